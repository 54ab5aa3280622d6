"""docs/architecture.md leads to files that exist."""

import re

from support import ROOT


def test_every_file_that_the_page_names_exists():
    names = re.findall(r"`([\w/.]+(?:\.py|\.yaml|/))`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(names) > 40
    assert [name for name in names if not (ROOT / name).exists() and not (ROOT / "src/bench" / name).exists()] == []
