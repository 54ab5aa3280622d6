"""A real SLURM with accounting, in a network namespace of its own.

The cluster `test` has two nodes, each with two stand-in GPUs. The cluster `other` has one, which declares no memory.
"""

import os
import shutil
import socket
import stat
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from support import need, until

PROGRAMS = ["slurmctld", "slurmd", "slurmdbd", "mariadbd", "munged", "ip"]
COMMON = """\
ClusterName={name}
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/{name}/state
SlurmdSpoolDir={folder}/{name}/%n
SlurmctldPidFile={folder}/{name}/slurmctld.pid
SlurmdPidFile={folder}/{name}/%n.pid
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=3
"""
CLUSTERS = {
    "test": """\
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
AccountingStorageEnforce=limits
AccountingStorageTRES=gres/gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=n1 Port=7001 {node} RealMemory=16000 Gres=gpu:2
NodeName=n2 Port=7002 {node} RealMemory=16000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=2:00:00
PartitionName=urgent Nodes=ALL PriorityTier=2 Hidden=YES
""",
    "other": """\
SlurmctldPort=6900
SelectTypeParameters=CR_CPU
NodeName=far Port=7003 {node}
PartitionName=elsewhere Nodes=ALL Default=YES
""",
}
NODES = {"test": ["n1", "n2"], "other": ["far"]}
SLURMDBD = """\
AuthInfo=socket={folder}/munge.socket
DbdHost=localhost
DbdAddr=127.0.0.1
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
# SLURM 22.05 on MariaDB 10.11 reads root's own limits, which are not set, as 0. Those of a QOS win over them.
ROOMY = "MaxJobsPerUser=99 MaxJobsAccruePerUser=99 MaxWall=120"
ACCOUNTS = [
    f"modify qos normal set MaxSubmitJobsPerUser=99 {ROOMY}",
    f"add qos two MaxSubmitJobsPerUser=2 {ROOMY}",
    "add cluster test",
    "add cluster other",
]


@dataclass
class Cluster:
    prefix: list[str]

    def ask(self, *command):
        return subprocess.run([*self.prefix, *command], capture_output=True, text=True, timeout=60).stdout.strip()

    def cancel_all(self):
        for name in CLUSTERS:
            self.ask("scancel", f"--clusters={name}", "--user=root")


@contextmanager
def running_cluster():
    need(os.geteuid() == 0 and all(map(shutil.which, PROGRAMS)), "root, SLURM's daemons and MariaDB")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        folder.chmod(0o755)
        _write_configs(folder)
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            process = psutil.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
            stack.callback(_stop, process)
            return process

        # Without a second address, getaddrinfo finds no IPv4 and the daemons die.
        network = f"ip link set lo up && ip addr add 127.0.0.2/8 dev lo && touch {folder}/up && exec sleep 7200"
        holder = start("unshare", "-n", "sh", "-c", network)
        until((folder / "up").exists, 20)
        inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net", "env"]
        clusters = {name: Cluster([*inside, f"SLURM_CONF={folder}/{name}/slurm.conf"]) for name in CLUSTERS}
        test = clusters["test"]

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start(*inside, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        database = [f"--datadir={folder}/database", f"--socket={folder}/database.socket", "--bind-address=127.0.0.1"]
        quick = ["--skip-grant-tables", "--innodb-flush-method=nosync", "--innodb-log-file-size=8M"]
        start(*inside, "mariadbd", "--no-defaults", "--user=root", *database, *quick)
        until(lambda: (folder / "munge.socket").exists() and (folder / "database.socket").exists(), 60)
        start(*test.prefix, "slurmdbd", "-D")
        until(lambda: "normal" in test.ask("sacctmgr", "show", "qos"), 120)
        for command in ACCOUNTS:
            assert test.ask("sacctmgr", "-i", *command.split()), command

        for name, cluster in clusters.items():
            start(*cluster.prefix, "slurmctld", "-D")
            for node in NODES[name]:
                start(*cluster.prefix, "slurmd", "-D", "-N", node)
        until(lambda: all(set(own.ask("sinfo", "-h", "-o", "%t").split()) == {"idle"} for own in clusters.values()), 60)
        try:
            yield test
        finally:
            test.cancel_all()
            until(lambda: not any(cluster.ask("squeue", "-h") for cluster in clusters.values()), 60)


def _write_configs(folder):
    facts = {"host": socket.gethostname().partition(".")[0], "folder": folder}
    facts["node"] = f"NodeHostname={facts['host']} NodeAddr=127.0.0.1 CPUs=4"
    for name, own in CLUSTERS.items():
        for subfolder in ("state", *NODES[name]):
            (folder / name / subfolder).mkdir(parents=True)
        (folder / name / "slurm.conf").write_text((COMMON + own).format(name=name, **facts))
    for index in range(2):
        os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3 + 2 * index))
    (folder / "test/gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    (folder / "test/slurmdbd.conf").write_text(SLURMDBD.format(**facts))
    (folder / "munge.key").write_bytes(os.urandom(128))
    for secret in ("munge.key", "test/slurmdbd.conf"):
        (folder / secret).chmod(0o600)
    (folder / "database").mkdir()


def _stop(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            member.kill()
    process.wait()
