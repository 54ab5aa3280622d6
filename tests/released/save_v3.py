"""Have commit f18519a write v3: a campaign under a model, one with untrusted rates, and one that was killed.

With that commit's source unpacked in RELEASE:

    PYTHONPATH=RELEASE/src:tests python -m released.save_v3 RELEASE tests/released/v3

The release runs in a temporary folder, whose path and host name are then replaced.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import bench
from released import HOME, V3_COMMANDS, read_json, replace_in_files
from released.save import HOST, pack, run


def kill_in_its_second_round(arguments):
    launcher = subprocess.Popen([sys.executable, "-m", "bench", *arguments])
    while not Path("unfinished/1/trial-1.npz").exists():
        time.sleep(0.02)
    time.sleep(0.5)
    launcher.kill()
    launcher.wait()


def keep(name, version):
    folder = version / name
    left_out = shutil.ignore_patterns("*.log", "*.lock", "*.npz", "report.html", "results.*", "artifacts", ".scratch")
    shutil.copytree(name, folder, ignore=left_out)
    replace_in_files(folder, str(Path.cwd()), HOME)
    host = read_json(next(folder.glob("0/*.json")))["host"]
    for key, value in HOST.items():
        replace_in_files(folder, f'"{key}": "{host[key]}"', f'"{key}": "{value}"')
    replace_in_files(folder, f'"node": "{host["name"]}"', f'"node": "{HOST["name"]}"')


def main(release, version):
    assert Path(bench.__file__).is_relative_to(release), f"{release}/src should come first in PYTHONPATH."
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ["PYTHONPATH"] = str(release / "src")
    version.mkdir()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("genes.txt").write_text("gene\ngene3\ngene7\ngene11\n")
        for name, arguments in V3_COMMANDS.items():
            if name == "unfinished":
                kill_in_its_second_round(arguments)
            else:
                run(*arguments)
            keep(name, version)
        pack(Path("data"), version / "data.tar.gz")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
