"""The verdict of `bench compare`, for the terminal, as Markdown and as JSON."""

import json
from typing import Any

from bench.console import show
from bench.report.formatting import rate
from bench.report.markdown import escape_markdown, markdown_table
from bench.report.ranking import Cell, Table
from bench.report.terminal import print_table
from bench.results.gate import Gate, Judged
from bench.results.schema import Result

_COLUMNS = ("case", "old", "new", "new / old", "95% interval", "verdict")


def print_gate(gate: Gate) -> None:
    table = _table(gate)
    print_table(table.columns, table.texts, table.numbers, wrap=0)
    show("\n" + "\n".join(_notes(gate)))
    if gate.differences:
        show("\n  ".join(["What differed:", *gate.differences]))
    show("\n".join(_conclusions(gate)))


def gate_as_markdown(gate: Gate) -> str:
    blocks = [f"**{escape_markdown(line)}**" for line in _conclusions(gate)]
    blocks += [markdown_table(_table(gate)), *map(escape_markdown, _notes(gate))]
    if gate.differences:
        blocks += ["What differed:", "\n".join(f"- {escape_markdown(line)}" for line in gate.differences)]
    return "\n\n".join(blocks) + "\n"


def gate_as_json(gate: Gate) -> str:
    fields = {
        "passed": not gate.failures,
        "threshold": gate.threshold,
        "old": gate.old_name,
        "new": gate.new_name,
        "by_turns": gate.by_turns,
        "same_data": gate.same_data,
        "same_code": gate.same_code,
        "cases": [_case_fields(case) for case in gate.cases],
        "only_old": gate.only_old,
        "only_new": gate.only_new,
        "differences": gate.differences,
    }
    return json.dumps(fields, indent=2, ensure_ascii=False) + "\n"


def _case_fields(case: Judged) -> dict[str, Any]:
    def side(result: Result) -> dict[str, Any]:
        speed = result.metrics.get("samples_per_sec")
        return {"status": result.outcome, "samples_per_sec": speed, "rates": result.rates, "versions": result.versions}

    return {
        "name": case.new.name,
        "ratio": case.change and case.change.ratio,
        "interval": case.change and case.change.interval,
        "verdict": case.verdict or None,
        "failure": case.failure or None,
        "old": side(case.old),
        "new": side(case.new),
    }


def _table(gate: Gate) -> Table:
    rows = []
    for case in gate.cases:
        ratio = f"{case.change.ratio:.2f}" if case.change else ""
        interval = "{:.2f}-{:.3g}".format(*case.change.interval) if case.change and case.change.interval else ""
        texts = case.new.name, _rate_or_outcome(case.old), _rate_or_outcome(case.new), ratio, interval, case.verdict
        rows.append([Cell(text) for text in texts])
    return Table("", _COLUMNS, range(1, 5), rows)


def _rate_or_outcome(result: Result) -> str:
    return rate(result.metrics["samples_per_sec"]) if result.status == "ok" else result.outcome


def _notes(gate: Gate) -> list[str]:
    data, code = ("the same" if is_same else "different" for is_same in (gate.same_data, gate.same_code))
    turns = "took turns" if gate.by_turns else "did not take turns, so a drift of the machine could pass for a change"
    notes = [f"From {gate.old_name} to {gate.new_name}: they have {data} data and {code} code, and {turns}."]
    for side, names in ((gate.old_name, gate.only_old), (gate.new_name, gate.only_new)):
        if names:
            notes.append(f"Only in {side}: {'; '.join(names)}")
    if not gate.differences:
        notes.append("Settings, host and versions are the same.")
    return notes


def _conclusions(gate: Gate) -> list[str]:
    return gate.failures or [f"No significant slowdown past {100 * gate.threshold:g}%."]
