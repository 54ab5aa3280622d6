"""Have commit f18519a write v3: loaders' states, and campaigns under a model, with untrusted rates, and killed.

With that commit's source unpacked in RELEASE:

    PYTHONPATH=RELEASE/src:tests python -m released.save_v3 RELEASE tests/released/v3

The release runs in a temporary folder, whose path and host name are then replaced.
"""

import json
import shutil
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

from released import V3_COMMANDS, digest_of, loaders_of_v3, read_json, replace_in_files, rows_of
from released.save import HOST, hide_machine, pack, run, running


def kill_in_its_second_round(arguments):
    launcher = subprocess.Popen([sys.executable, "-m", "bench", *arguments])
    while not Path("unfinished/1/trial-1.npz").exists():
        time.sleep(0.02)
    time.sleep(0.5)
    launcher.kill()
    launcher.wait()


def save_states(version):
    lines = []
    for name, loader in loaders_of_v3().items():
        loader.set_epoch(1)
        batches = iter(loader)
        assert rows_of(islice(batches, 3))
        saved = {"state": loader.state_dict(), "rest_of_epoch": digest_of(batches), "next_epoch": digest_of(loader)}
        lines.append(f"{json.dumps(name)}: {json.dumps(saved)}")
    (version / "states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def keep(name, version):
    folder = version / name
    left_out = shutil.ignore_patterns("*.log", "*.lock", "*.npz", "report.html", "results.*", "artifacts", ".scratch")
    shutil.copytree(name, folder, ignore=left_out)
    host = read_json(next(folder.glob("0/*.json")))["host"]
    hide_machine(folder, host)
    replace_in_files(folder, f'"node": "{host["name"]}"', f'"node": "{HOST["name"]}"')


def main(release, version):
    with running(release):
        version.mkdir()
        Path("genes.txt").write_text("gene\ngene3\ngene7\ngene11\n")
        for name, arguments in V3_COMMANDS.items():
            if name == "unfinished":
                kill_in_its_second_round(arguments)
            else:
                run(*arguments)
            keep(name, version)
        pack(Path("data"), version / "data.tar.gz")
        save_states(version)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
