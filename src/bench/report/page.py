"""report.html: one file that needs no network."""

import importlib.resources
import importlib.util
import re
from dataclasses import asdict, replace
from typing import Any

import jinja2

from bench.console import warn
from bench.io.disk import human_size
from bench.report import figures, sweep_figures
from bench.report.findings import Findings
from bench.report.formatting import duration
from bench.report.plotting import Figure, Palette
from bench.report.ranking import problems, ranking
from bench.results.schema import flatten

# The report's figures, from the top of the page down. To add one, write a function that takes the findings and the
# palette and yields a `Figure`, or none if the results lack its data, and list it here.
FIGURES = [
    figures.ranked,
    figures.trade_offs,
    sweep_figures.swept,
    figures.batch_time,
    figures.latency_tails,
    figures.over_time,
]

_ATLAS_ROWS = 100_000_000
_MOST_COSTED = 20
_LONGEST_NAME = 80


def draw(findings: Findings) -> list[Figure]:
    """Every figure for which there is data, each under a unique name that is safe for a file."""
    if not findings.measured:
        return []
    palette = Palette(result.loader for result in findings.measured)
    drawn: list[Figure] = []
    for make_figures in FIGURES:
        for figure in make_figures(findings, palette):
            name = re.sub(r"[^A-Za-z0-9_]+", "-", figure.name)[:_LONGEST_NAME].strip("-")
            if any(earlier.name == name for earlier in drawn):
                name = f"{name}-{len(drawn)}"
            drawn.append(replace(figure, name=name))
    return drawn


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
    template = importlib.resources.files("bench.report").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(template).render(
        answers=findings.answers,
        campaigns=sorted({result.campaign for result in results}),
        n_cases=len(results),
        n_problems=len(results) - len(findings.measured),
        ranking=ranking(results),
        figures=[asdict(figure) for figure in drawn],
        costs=_costs(findings),
        problems=problems(findings.cases, most_named=len(results)),
        facts=_facts(findings),
        plotly=script,
    )


def _costs(findings: Findings) -> dict[str, Any]:
    """The table "What the store costs"."""
    shown, note = figures.leading(findings, _MOST_COSTED)
    rows = [
        [
            findings.label(result),
            human_size(1e6 * result.metrics["store_size_mb"]) if "store_size_mb" in result.metrics else "",
            duration(result.metrics["conversion_seconds"]) if "conversion_seconds" in result.metrics else "",
            findings.payback(result),
            duration(_ATLAS_ROWS / result.metrics["samples_per_sec"]),
        ]
        for result in shown
    ]
    return {"rows": rows, "note": note}


def _facts(findings: Findings) -> list[list[str]]:
    """The table "Host and versions": each fact, with every value that it has among the cases."""
    facts: dict[str, list[str]] = {}
    for result in findings.cases.values():
        about = {"data": result.dataset.description, "host": result.host, **result.versions, "commit": result.commit}
        for name, value in flatten(about).items():
            if value is not None:
                facts.setdefault(name, []).append(str(value))
    return [[name, "; ".join(dict.fromkeys(values))] for name, values in facts.items()]
