"""Have commit 1b8bba0 write v1, the fixtures that hold later code to its promises.

The folder must already have `mine/` (the loaders of that release's docs), `campaign/` (a finished one, with a skipped
case), and data.tar.gz and other-stores.tar.gz (data folders, as test_saved.py reads them). Then, with the release's
source unpacked in RELEASE:

    PYTHONPATH=RELEASE/src:tests unshare -n python -m released.save RELEASE tests/released/v1

That writes the rest. The release runs in a temporary folder, whose path and host name are then replaced. `unshare -n`
keeps Deep Lake from calling home. `campaign/` and the first two archives are a little older than that commit.
"""

import io
import json
import lzma
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, closing, contextmanager, redirect_stdout
from itertools import islice
from pathlib import Path

import yaml

from bench import cli
from bench.direct import DirectLoader
from released import (
    HOME,
    ONE_EPOCH,
    SAVED_DATA,
    read_json,
    replace_in_database,
    replace_in_files,
    rows_of,
    unpack,
)

GROUPS = ["dataset", "loader", "store", "workload", "hardware"]
HOST = {"name": "node1", "system": "Linux x86_64"}  # In place of the real ones.
PLATES = "data/generated-*/*.h5ad"


def run(*arguments):
    with redirect_stdout(io.StringIO()) as out:
        assert cli.main(arguments) == 0, arguments
    return out.getvalue()


def names_in(conf):
    """What a saved config or data folder can name."""
    options = [yaml.safe_load(file.read_text()) for group in GROUPS for file in (conf / group).glob("*.yaml")]
    targets = {option["_target_"] for option in options if "_target_" in option}
    stores = {file.stem for file in (conf / "store").glob("*.yaml")} - {"auto"}
    return {"targets": sorted(targets), "stores": sorted(stores)}


def direct_states():
    """For each set of arguments, a state from the middle of epoch 1, and what each rank gave when it resumed."""
    saved = []
    blocks = {"block_size": 4, "buffer_size": 16, "seed": 3}
    for settings in ({}, blocks, {"world_size": 2}, blocks | {"world_size": 2, "drop_last": True}):
        arguments = {"paths": PLATES, "batch_size": 8, **settings}
        loader = DirectLoader(**arguments, rank=0)
        loader.set_epoch(1)
        rows_of(islice(loader, len(loader) // 2))
        state, ranks = loader.state_dict(), []
        for rank in range(settings.get("world_size", 1)):
            resumed = DirectLoader(**arguments, rank=rank)
            resumed.load_state_dict(state)
            ranks.append({"rest_of_epoch": rows_of(resumed), "next_epoch": rows_of(resumed)})
        saved.append({"arguments": arguments, "state": state, "ranks": ranks})
    return saved


def hide_machine(folder, host):
    """Replace this machine's path and names in a saved campaign."""
    replace_in_files(folder, str(Path.cwd()), HOME)
    for key, value in HOST.items():
        replace_in_files(folder, f'"{key}": "{host[key]}"', f'"{key}": "{value}"')


def save_unfinished(version):
    """A campaign of two cases, killed as the second begins."""
    arguments = [*SAVED_DATA, *ONE_EPOCH, "batch_size=8", "loader=scdataset", "loader.block_size=2,4"]
    arguments += ["loader.num_workers=0", "hardware=cpu", "hydra.sweep.dir=unfinished", "-m"]
    command = [sys.executable, "-m", "bench", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        said = b""
        while b"[2/2]" not in said:
            said += (chunk := process.stderr.read1())
            assert chunk, said
        os.killpg(process.pid, signal.SIGKILL)
    folder = shutil.copytree("unfinished", version / "unfinished")
    hide_machine(folder, read_json(folder / "0" / "result.json")["host"])
    write_json(version / "unfinished.json", arguments)


def save_database(version):
    """It holds the finished campaign, and the one case of the other that ended."""
    run("sync", "campaign", "--tracking-uri", "sqlite:///mlflow.db")
    replace_in_database("mlflow.db", str(Path.cwd()), HOME)
    with closing(sqlite3.connect("mlflow.db", autocommit=True)) as database:
        for key, value in HOST.items():
            database.execute("UPDATE tags SET value = ? WHERE key = ?", (value, f"host.{key}"))
        database.execute("VACUUM")  # Or the old text stays in free pages.
    (version / "mlflow.db.xz").write_bytes(lzma.compress(Path("mlflow.db").read_bytes()))


def save_stores(version):
    """The formats that the other two archives lack."""
    generated, images = SAVED_DATA[:-1], ["dataset=images", "dataset.n_obs=6", "dataset.size=8"]
    run("prepare", *generated, "store=deeplake,deeplake_dense,h5ad", "store.compressor=gzip", "data_dir=more")
    run("prepare", *images, "store=deeplake,png", "data_dir=more")
    pack(Path("more"), version / "more-stores.tar.gz")


def pack(folder, path):
    def without_owner(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(path, "w:gz") as archive:
        for entry in sorted(folder.glob("[!.]*")):
            archive.add(entry, entry.name, filter=without_owner)


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")


@contextmanager
def running(release):
    """Work in a temporary folder, in which commands run the release's code."""
    assert Path(cli.__file__).is_relative_to(release), f"{release}/src should come first in PYTHONPATH."
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ["PYTHONPATH"] = str(release / "src")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield


def main(release, version):
    with running(release):
        unpack(version / "data.tar.gz")
        shutil.copytree(version / "campaign", "campaign")
        write_json(version / "names.json", names_in(release / "conf"))
        write_json(version / "direct-states.json", direct_states())
        save_unfinished(version)
        save_database(version)
        save_stores(version)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
