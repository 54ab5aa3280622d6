"""A real one-node SLURM without accounting, in a network namespace of its own. Its two GPUs are stand-ins."""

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

SLURM_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
DefMemPerCPU=500
ReturnToService=2
KillWait=3
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=2:00:00 State=UP
"""


@dataclass
class Cluster:
    prefix: list[str]

    def ask(self, *command):
        return subprocess.run([*self.prefix, *command], capture_output=True, text=True, timeout=60).stdout.strip()


@contextmanager
def running_cluster():
    need(
        os.geteuid() == 0 and all(map(shutil.which, ["slurmctld", "slurmd", "munged", "ip"])),
        "root and SLURM's daemons",
    )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        folder.chmod(0o755)
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            process = psutil.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
            stack.callback(_stop, process)
            return process

        # Without a second address, getaddrinfo finds no IPv4 and the daemons die.
        holder = start(
            "unshare",
            "-n",
            "sh",
            "-c",
            f"ip link set lo up && ip addr add 127.0.0.2/8 dev lo && touch {folder}/up && exec sleep 7200",
        )
        until((folder / "up").exists, 20)
        (folder / "slurm.conf").write_text(
            SLURM_CONF.format(host=socket.gethostname().partition(".")[0], folder=folder)
        )
        for index in range(2):
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3 + 2 * index))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        for name in ("state", "spool"):
            (folder / name).mkdir()

        cluster = Cluster(["nsenter", f"--net=/proc/{holder.pid}/ns/net", "env", f"SLURM_CONF={folder}/slurm.conf"])
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start(*cluster.prefix, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists, 20)
        start(*cluster.prefix, "slurmctld", "-D")
        start(*cluster.prefix, "slurmd", "-D")
        until(lambda: cluster.ask("sinfo", "-h", "-o", "%t") == "idle", 60)
        try:
            yield cluster
        finally:
            cluster.ask("scancel", "--partition=main")
            until(lambda: not cluster.ask("squeue", "-h"), 60)


def _stop(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            member.kill()
    process.wait()
