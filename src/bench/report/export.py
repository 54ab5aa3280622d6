"""Write a report's files."""

import importlib.util
import json
import re
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from bench.cells.errors import InputError, one_line
from bench.report import page
from bench.report.answers import answers
from bench.report.formatting import capitalised
from bench.report.markdown import escape_markdown, markdown_table
from bench.report.points import Answer
from bench.report.tables import problems, remarks, tables
from bench.results.findings import Findings
from bench.results.table import as_frame

DEFAULT_FORMATS = ("html", "csv", "parquet")
_IMAGES = ("svg", "png")
_PNG_SCALE = 3
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


def _csv(frame: pd.DataFrame, path: Path) -> None:
    texts = frame.select_dtypes(exclude=["number", "bool"]).map(_escape_formula)
    frame.assign(**texts).rename(columns=_escape_formula).to_csv(path, index=False)


def _escape_formula(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and _FORMULA_START.match(value) else value


def _yaml(frame: pd.DataFrame, path: Path) -> None:
    records = json.loads(frame.to_json(orient="records"))  # By way of JSON, NumPy's types become plain ones.
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    path.write_text(yaml.dump(records, Dumper=dumper, sort_keys=False, allow_unicode=True), encoding="utf-8")


_TABLES: dict[str, Callable[[pd.DataFrame, Path], None]] = {
    "csv": _csv,
    "parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "yaml": _yaml,
}
FORMATS = ("html", "markdown", *_TABLES, *_IMAGES)


def write_report(findings: Findings, folder: Path, formats: Sequence[str] = DEFAULT_FORMATS) -> list[Path]:
    """Write the report in each of the formats, and return the files in that order."""
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    frame = as_frame(findings.unpooled)
    files = []
    for name in dict.fromkeys(formats):
        if name in _IMAGES:
            files += _images(findings, folder / "figures", name)
            continue
        if name in _TABLES:
            file = folder / f"results.{name}"
            _TABLES[name](frame, file)
        elif name == "html":
            file = folder / "report.html"
            file.write_text(page.render(findings), encoding="utf-8")
        else:
            file = folder / "report.md"
            file.write_text(_markdown(findings), encoding="utf-8")
        files.append(file)
    return files


def as_markdown(answer: Answer) -> str:
    blocks = [f"**{escape_markdown(answer.headline)}**", escape_markdown(answer.conditions)]
    for point in answer.points:
        blocks.append(f"- {point.topic}: {escape_markdown(point.text)}".rstrip())
        if point.command:
            blocks.append(textwrap.indent(point.command, " " * 6))
    return "\n\n".join(block for block in blocks if block)


def _markdown(findings: Findings) -> str:
    blocks = ["# loaderbench report", *map(as_markdown, answers(findings))]
    blocks += ["## All cases", escape_markdown(capitalised(findings.shared))]
    for table in tables(findings):
        blocks += [
            f"### {escape_markdown(table.heading)}" if table.heading else "",
            markdown_table(table),
            escape_markdown(table.note),
        ]
    blocks += remarks(findings)
    for kind, text, names in problems(findings):
        cases = [f"  - {escape_markdown(name)}" for name in names]
        blocks.append("\n".join([f"- {kind}: {escape_markdown(text)}", *cases]))
    return "\n\n".join(block for block in blocks if block) + "\n"


def _images(findings: Findings, folder: Path, suffix: str) -> list[Path]:
    """Save every figure as a file, through Kaleido and Chrome."""
    instead = "Or use the buttons beside each figure in report.html."
    if not importlib.util.find_spec("kaleido"):
        raise InputError(
            f"--format {suffix} needs Chrome and Kaleido (the extra `figures`): pip install kaleido. {instead}"
        )
    import kaleido

    folder.mkdir(exist_ok=True)
    jobs: list[dict[str, Any]] = []
    for figure in page.draw(findings):
        layout = page.saved_layout(findings, figure)
        size = {key: layout[key] for key in ("width", "height")}
        jobs.append(
            {
                "fig": {"data": figure.data, "layout": layout},
                "path": folder / f"{figure.file_name}.{suffix}",
                "opts": {"format": suffix, "scale": 1 if suffix == "svg" else _PNG_SCALE, **size},
            }
        )
    try:
        # With MathJax on, Kaleido would fetch it from the network.
        kaleido.write_fig_from_object_sync(jobs, kopts={"mathjax": False}, cancel_on_error=True)
    except Exception as error:
        raise InputError(
            f"Kaleido could not draw the figures ({one_line(error)}). Install Chrome or Chromium. {instead}"
        ) from None
    return [job["path"] for job in jobs]
