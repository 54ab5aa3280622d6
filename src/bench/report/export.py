"""Write a report's files."""

import importlib.util
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd
import yaml

from bench.console import one_line
from bench.contracts import InputError
from bench.report import page
from bench.report.findings import Findings
from bench.report.ranking import problems, ranking
from bench.results.table import as_frame

DEFAULT_FORMATS = ("html", "csv", "parquet")
_IMAGES = ("svg", "png")
_FIGURE_WIDTH = 900


def _csv(frame: pd.DataFrame, path: Path) -> None:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""

    def inert(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    texts = frame.select_dtypes(exclude=["number", "bool"]).map(inert)
    frame.assign(**texts).rename(columns=inert).to_csv(path, index=False)


def _yaml(frame: pd.DataFrame, path: Path) -> None:
    records = json.loads(frame.to_json(orient="records"))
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
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    frame, files = as_frame(findings.cases), []
    for name in dict.fromkeys(formats):
        if name in _IMAGES:
            files += _images(findings, folder / "figures", name)
        elif name in _TABLES:
            files.append(folder / f"results.{name}")
            _TABLES[name](frame, files[-1])
        else:
            files.append(folder / ("report.html" if name == "html" else "report.md"))
            files[-1].write_text(page.render(findings) if name == "html" else _markdown(findings), encoding="utf-8")
    return files


def _markdown(findings: Findings) -> str:
    def plain(words: str) -> str:
        return re.sub(r"([\\`*\[\]<>|&~#$]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(words.split()))

    table = ranking(list(findings.cases.values()))
    rule = ["--:" if index in table.numbers else "---" for index in range(len(table.columns))]
    rows = [map(plain, table.columns), rule, *(map(plain, row) for row in table.rows)]
    blocks = ["# loaderbench report"]
    for answer in findings.answers:
        blocks += [plain(answer.text), *(["    " + answer.command.replace("\n", "\n    ")] if answer.command else [])]
    blocks += [plain(table.heading), "\n".join(f"| {' | '.join(row)} |" for row in rows), *table.remarks]
    blocks.append(
        "\n".join(f"- {plain(f'{kind} ({names}): {text}')}" for kind, names, text in problems(findings.cases))
    )
    return "\n\n".join(filter(None, blocks)) + "\n"


def _images(findings: Findings, folder: Path, suffix: str) -> list[Path]:
    instead = "Or use the buttons beside each figure in report.html."
    if not importlib.util.find_spec("kaleido"):
        raise InputError(
            f"--format {suffix} needs Chrome and Kaleido (the extra `figures`): pip install kaleido. {instead}"
        )
    import kaleido

    folder.mkdir(exist_ok=True)
    jobs = [
        {
            "fig": {"data": figure.data, "layout": figure.layout},
            "path": folder / f"{figure.name}.{suffix}",
            "opts": {
                "format": suffix,
                "width": _FIGURE_WIDTH,
                "height": figure.layout["height"],
                "scale": 1 if suffix == "svg" else 3,
            },
        }
        for figure in page.draw(findings)
    ]
    try:
        kaleido.write_fig_from_object_sync(
            jobs, kopts={"mathjax": False}, cancel_on_error=True
        )  # MathJax would be fetched.
    except Exception as error:
        raise InputError(
            f"Kaleido could not draw the figures ({one_line(error)}). Install Chrome or Chromium. {instead}"
        ) from None
    return [job["path"] for job in jobs]  # type: ignore[misc]
