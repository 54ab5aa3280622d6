"""report.html: one file that needs no network."""

import importlib.resources
import importlib.util
import re
from dataclasses import asdict, replace
from typing import Any

import jinja2

from bench.console import warn
from bench.io.disk import human_size
from bench.report import figures
from bench.report.findings import Findings
from bench.report.formatting import duration
from bench.report.plotting import Figure, Palette
from bench.report.ranking import problems, ranking
from bench.report.sweep_figures import swept
from bench.results.schema import flatten

_ATLAS_ROWS = 100_000_000
_MOST_COSTED = 20


def draw(findings: Findings) -> list[Figure]:
    """Every figure that the data has, each under a name that is safe for a file."""
    if not findings.measured:
        return []
    palette = Palette(result.loader for result in findings.measured)
    drawn = [
        figures.ranked(findings, palette),
        *figures.trade_offs(findings, palette),
        *swept(findings, palette),
        *figures.batch_time(findings, palette),
        *figures.over_time(findings, palette),
    ]
    names: list[str] = []
    for figure in drawn:
        name = re.sub(r"[^A-Za-z0-9_]+", "-", figure.name)[:80].strip("-")
        names.append(f"{name}-{len(names)}" if name in names else name)
    return [replace(figure, name=name) for figure, name in zip(drawn, names, strict=True)]


def render(findings: Findings) -> str:
    drawn, results, script = draw(findings), list(findings.cases.values()), ""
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
    facts: dict[str, dict[str, None]] = {}
    for result in findings.cases.values():
        about = {"data": result.dataset.description, "host": result.host, **result.versions, "commit": result.commit}
        for name, value in flatten(about).items():
            if value is not None:
                facts.setdefault(name, {})[str(value)] = None
    return [[name, "; ".join(values)] for name, values in facts.items()]
