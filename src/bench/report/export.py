"""Write a report's files: the tables, Markdown, images, and report.html, which is one file that needs no network."""

import importlib.resources
import importlib.util
import json
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from bench.cells.errors import InputError, one_line
from bench.report import figures, sweep_figures
from bench.report.answers import answers, atlas_epoch, payback, size
from bench.report.formatting import capitalised, duration, job_time
from bench.report.plotting import DARK, Figure, Json, Palette, leading, text, with_room_for_legend
from bench.report.tables import Cell, Table, escape_markdown, markdown_table, page_template, problems, remarks, tables
from bench.report.verdicts import Answer
from bench.results.findings import Findings
from bench.results.folder import as_frame
from bench.results.metrics import has_job_time, job_seconds
from bench.results.schema import Result, flatten
from bench.system.console import warn

DEFAULT_FORMATS = ("html", "csv", "parquet")
_IMAGES = ("svg", "png")
_PNG_SCALE = 3
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
# The report's figures, from the top of the page down. To add one, write a function that takes the findings and the
# palette and yields a `Figure`, or none if the results lack its data, and list it here.
FIGURES = [
    figures.whole_job,
    figures.ranked,
    figures.trade_offs,
    sweep_figures.swept,
    sweep_figures.by_page_cache,
    figures.batch_time,
    figures.latency_tails,
    figures.over_time,
]

_MOST_COSTED = 20
_LONGEST_NAME = 160
# A saved figure is as wide as a page of a paper. These are its pixels, and the characters in a line of its title.
_SAVED_WIDTH, _TITLE_LINE_HEIGHT, _TITLE_WIDTH = 900, 19, 110


def _csv(frame: pd.DataFrame, path: Path) -> None:
    texts = frame.select_dtypes(exclude=["number", "bool"]).map(_escape_formula)
    frame.assign(**texts).rename(columns=_escape_formula).to_csv(path, index=False)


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
            file.write_text(render(findings), encoding="utf-8")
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


def draw(findings: Findings) -> list[Figure]:
    """Every figure for which there is data, each under a unique name. Their files sort in the order of the page."""
    if not findings.measured:
        return []
    palette = Palette(result.loader for result in findings.measured)
    drawn: list[Figure] = []
    for make_figures in FIGURES:
        for figure in make_figures(findings, palette):
            name = re.sub(r"[^A-Za-z0-9_]+", "-", f"{figure.name} {figure.group}")[:_LONGEST_NAME].strip("-")
            if any(earlier.name == name for earlier in drawn):
                name = f"{name}-{len(drawn)}"
            drawn.append(replace(with_room_for_legend(figure), name=name))
    digits = max(2, len(str(len(drawn))))
    return [replace(figure, file_name=f"{place:0{digits}}-{figure.name}") for place, figure in enumerate(drawn, 1)]


def saved_layout(findings: Findings, figure: Figure) -> Json:
    """The figure's layout as a file of its own, which must say what it shows, and under which conditions."""
    conditions = capitalised(", ".join(filter(None, [figure.group, findings.shared])))
    words = f"<b>{text(figure.title, _TITLE_WIDTH)}</b><br>{text(conditions, _TITLE_WIDTH)}"
    room = _TITLE_LINE_HEIGHT * (2 + words.count("<br>"))
    title = {"text": words, "font": {"size": 14}, "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 24}}
    legend = {"orientation": "v", "x": 1, "xref": "container", "xanchor": "right", "y": 1, "yanchor": "top"}
    return figure.layout | {
        "title": title,
        "legend": figure.layout["legend"] | legend,
        "margin": figure.layout["margin"] | {"t": room},
        "width": _SAVED_WIDTH,
        "height": figure.layout["height"] + room,
    }


def render(findings: Findings) -> str:
    """The page, with Plotly's script inside it."""
    results = list(findings.cases.values())
    drawn, script = draw(findings), ""
    if drawn and importlib.util.find_spec("plotly"):
        script = importlib.resources.files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8")
    elif drawn:
        warn(
            "Plotly is not installed, so the report has no figures. `bench report` adds them on a machine that has it."
        )
        drawn = []
    costed, costs_note = leading(findings.groups, _MOST_COSTED)
    return page_template("page.html").render(
        answers=answers(findings),
        campaigns=sorted(findings.campaigns.values()),
        n_cases=len(results),
        n_groups=len(findings.groups),
        n_unmeasured=len(findings.unmeasured),
        n_warned=sum(bool(result.warnings) for result in findings.measured),
        shared=capitalised(findings.shared),
        tables=tables(findings),
        remarks=list(remarks(findings)),
        figures=[asdict(figure) | {"saved_layout": saved_layout(findings, figure)} for figure in drawn],
        dark=DARK,
        conditions=list(findings.unshared),
        costs=_costs(findings, costed),
        costs_note=costs_note,
        problems=problems(findings),
        facts=_facts(findings),
        plotly=script,
    )


def _escape_formula(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and _FORMULA_START.match(value) else value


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
    for kind, words, names in problems(findings):
        cases = [f"  - {escape_markdown(name)}" for name in names]
        blocks.append("\n".join([f"- {kind}: {escape_markdown(words)}", *cases]))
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
    for figure in draw(findings):
        layout = saved_layout(findings, figure)
        pixels = {key: layout[key] for key in ("width", "height")}
        jobs.append(
            {
                "fig": {"data": figure.data, "layout": layout},
                "path": folder / f"{figure.file_name}.{suffix}",
                "opts": {"format": suffix, "scale": 1 if suffix == "svg" else _PNG_SCALE, **pixels},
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


def _costs(findings: Findings, shown: list[Result]) -> Table:
    def row(result: Result) -> dict[str, Cell]:
        metrics, converting = result.metrics, result.metrics.get("conversion_seconds")
        one_epoch = job_seconds(result, 1) if has_job_time(result) else None
        return {
            "case": Cell(findings.label(result)),
            "memory": Cell(size(result, "peak_memory_mb"), metrics.get("peak_memory_mb")),
            "GPU memory": Cell(size(result, "peak_gpu_memory_mb"), metrics.get("peak_gpu_memory_mb")),
            "store size": Cell(size(result, "store_size_mb"), metrics.get("store_size_mb")),
            "conversion": Cell("" if converting is None else duration(converting), converting),
            "all for one epoch": Cell("" if one_epoch is None else job_time(one_epoch), one_epoch),
            "epoch of 100M rows (projected)": Cell(atlas_epoch(result), 1 / metrics["samples_per_sec"]),
            "converting pays after": Cell(payback(findings.group_of(result), result)),
        }

    rows = [row(result) for result in shown]
    columns = [title for title in (rows[0] if rows else ()) if any(cells[title].text for cells in rows)]
    cells = [[row[title] for title in columns] for row in rows]
    return Table("", columns, range(1, len(columns) - 1), cells, cases=shown)


def _facts(findings: Findings) -> list[list[str]]:
    """The table "Host and versions": each fact, with every value that it has among the cases."""
    facts: dict[str, list[str]] = {}
    for result in findings.unpooled.values():
        about = {"data": result.dataset.description, "host": result.host, **result.versions, "commit": result.commit}
        for name, value in flatten(about).items():
            if value is not None:
                facts.setdefault(name, []).append(str(value))
    return [[name, "; ".join(dict.fromkeys(values))] for name, values in facts.items()]
