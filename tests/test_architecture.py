"""What docs/architecture.md says of the path of one command."""

import json
import re
import traceback
from pathlib import Path

from bench.trial import parent
from support import QUICK, ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()
TRACING = """
import json, pathlib, traceback
from bench.loaders.anndata_backed import AnndataBacked
class Tracing(AnndataBacked):
    def open(self, stored, request):
        pathlib.Path("stack.json").write_text(json.dumps([frame.filename for frame in traceback.extract_stack()]))
        return super().open(stored, request)
"""


def test_a_command_reaches_the_loop_through_the_seven_modules_that_the_page_names(bench, monkeypatch):
    Path("mine/loader").mkdir(parents=True)
    Path("mine/loader/tracing.yaml").write_text("_target_: tracing.Tracing")
    Path("mine/tracing.py").write_text(TRACING)
    files, watch = [], parent.supervise

    def watch_and_note(*arguments):
        files.extend(frame.filename for frame in traceback.extract_stack())
        return watch(*arguments)

    monkeypatch.setattr(parent, "supervise", watch_and_note)
    bench("--config-dir", "mine", "loader=tracing", *QUICK, "hardware=cpu").all_ok(1)
    files += json.loads(Path("stack.json").read_text())
    on_the_way = list(dict.fromkeys(file for file in files if Path(file).is_relative_to(ROOT / "src")))
    documented = re.findall(r"^\| \d \| `(\S+)` \|", PAGE, re.M)
    assert len(on_the_way) == len(documented) == 7
    assert [name for name, file in zip(documented, on_the_way, strict=True) if name not in file] == []


def test_every_file_that_the_page_names_exists():
    names = re.findall(r"`([\w/.]+(?:\.py|\.yaml|/))`", PAGE)
    assert len(names) > 40
    assert [name for name in names if not (ROOT / name).exists() and not (ROOT / "src/bench" / name).exists()] == []
