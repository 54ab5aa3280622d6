"""The verdict of `bench compare`, for the terminal, as Markdown and as JSON."""

import json
import textwrap
from typing import Any

from bench.report.formatting import rate
from bench.report.tables import Cell, Table, escape_markdown, markdown_table
from bench.report.terminal import print_table
from bench.report.verdicts import command_for
from bench.results.estimator import Estimate
from bench.results.gate import Gate, Judged
from bench.results.schema import Result
from bench.system.console import show

_COLUMNS = ("case", "old", "new", "new / old", "95% interval", "verdict")
_WIDE = 100


def print_gate(gate: Gate) -> None:
    table = _table(gate)
    print_table(table.columns, table.texts, table.numbers, wrap=0)
    show("\n" + "\n".join(_notes(gate)))
    if gate.differences:
        show("\n  ".join(["What differed:", *gate.differences]))
    show("\n".join(_conclusions(gate)))
    for command in _commands_to_settle(gate):
        show(f"  {command}")


def gate_as_markdown(gate: Gate) -> str:
    blocks = [f"**{escape_markdown(line)}**" for line in _conclusions(gate)]
    blocks += [textwrap.indent(command, " " * 4) for command in _commands_to_settle(gate)]
    blocks += [markdown_table(_table(gate)), *map(escape_markdown, _notes(gate))]
    if gate.differences:
        blocks += ["What differed:", "\n".join(f"- {escape_markdown(line)}" for line in gate.differences)]
    return "\n\n".join(blocks) + "\n"


def gate_as_json(gate: Gate) -> str:
    fields = {
        "passed": gate.outcome == "passed",
        "outcome": gate.outcome,
        "threshold": gate.threshold,
        "old": gate.old.name,
        "new": gate.new.name,
        "by_turns": gate.by_turns,
        "same_data": gate.same_data,
        "same_code": gate.same_code,
        "cases": [_case_fields(case) for case in gate.cases],
        "failures": gate.failures,
        "commands_to_settle": _commands_to_settle(gate),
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
        "ratio": case.change and case.change.value,
        "interval": [case.change.low, case.change.high] if case.change and case.change.has_interval else None,
        "outcome": case.outcome,
        "verdict": case.verdict or None,
        "failure": case.failure or None,
        "old": side(case.old),
        "new": side(case.new),
    }


def _table(gate: Gate) -> Table:
    rows = []
    for case in gate.cases:
        ratio = f"{case.change.value:.2f}" if case.change else ""
        interval = _interval(case.change) if case.change and case.change.has_interval else ""
        texts = case.new.name, _rate_or_outcome(case.old), _rate_or_outcome(case.new), ratio, interval, case.verdict
        rows.append([Cell(text) for text in texts])
    return Table("", _COLUMNS, range(1, 5), rows)


def _interval(change: Estimate) -> str:
    """Both ends have the same number of decimals: two, or up to four if that tells them apart."""
    if change.high >= _WIDE:
        return f"{change.low:.2f} or more"
    digits = next((digits for digits in (2, 3) if round(change.low, digits) != round(change.high, digits)), 4)
    return f"{change.low:.{digits}f}-{change.high:.{digits}f}"


def _rate_or_outcome(result: Result) -> str:
    return rate(result.metrics["samples_per_sec"]) if result.status == "ok" else result.outcome


def _notes(gate: Gate) -> list[str]:
    data, code = ("the same" if is_same else "different" for is_same in (gate.same_data, gate.same_code))
    turns = "took turns" if gate.by_turns else "did not take turns, so a drift of the machine could pass for a change"
    notes = [f"From {gate.old.name} to {gate.new.name}: they have {data} data and {code} code, and {turns}."]
    for side, names in ((gate.old.name, gate.only_old), (gate.new.name, gate.only_new)):
        if names:
            notes.append(f"Only in {side}: {'; '.join(names)}")
    if not gate.differences:
        notes.append("Settings, host and versions are the same.")
    return notes


def _conclusions(gate: Gate) -> list[str]:
    if gate.outcome == "passed":
        within, ruled_out = (f"{100 * share:g}%" for share in (gate.threshold, min(1, 2 * gate.threshold)))
        return [f"No case was measured as over {within} slower, and the noise rules out {ruled_out}."]
    if not (commands := _commands_to_settle(gate)):
        return gate.failures
    if _is_one_campaign(gate):
        return [*gate.failures, "To settle it, run this, and compare its folder:"]
    how = "run this with each side's code" if len(commands) == 1 else "run these, the old side's first"
    return [*gate.failures, f"To settle it, {how}, and compare the two folders:"]


def _is_one_campaign(gate: Gate) -> bool:
    """Whether the sides are the two builds of one."""
    return all(case.old.campaign == case.new.campaign and case.old.key != case.new.key for case in gate.cases)


def _commands_to_settle(gate: Gate) -> list[str]:
    """For the cases that more trials would decide: one command, or one for each side if their settings differ."""
    if not (noisy := [case for case in gate.cases if case.repeats]):
        return []
    old, new = [case.old for case in noisy], [case.new for case in noisy]
    settings: dict[str, object] = {"repeats": max(case.repeats for case in noisy)}
    campaigns = [[*old, *new]] if _is_one_campaign(gate) else [old, new]
    return list(dict.fromkeys(command_for(cases, settings) for cases in campaigns))
