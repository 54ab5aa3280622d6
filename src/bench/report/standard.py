"""Standard runs as tables: in the terminal, as Markdown, and on one page for all machines."""

from collections.abc import Sequence
from pathlib import Path

from bench.report.formatting import job_time, short
from bench.report.tables import NO_RANK, Cell, Table, escape_markdown, markdown_table, page_template
from bench.report.terminal import print_table
from bench.results.standard import BEST, DEFAULTS, JOBS, Entry, Kind, Run, by_machine
from bench.system.console import show
from bench.system.disk import human_size

POOR_SHUFFLE, IN_DOUBT = "†", "‡"
KINDS: dict[Kind, str] = {DEFAULTS: "At their defaults", BEST: "With their best settings"}
FORMATS = ("html", "markdown")
_TEXTS = ("#", "loader", "store", "settings")


def marked_time(entry: Entry) -> str:
    """The time of its job with its marks, or else why it has none."""
    if entry.status != "ok":
        return entry.status
    marks = (POOR_SHUFFLE if entry.shuffles_poorly else "") + (IN_DOUBT if entry.doubts else "")
    return (job_time(entry.figures.job_seconds) if entry.figures else "unknown") + marks


def describe_job(run: Run, job: str) -> str:
    """Such as "1,000,000 cells, from a sample of 301,716: the same plates, ..."."""
    figures = next((entry.figures for entry in run.table(job, DEFAULTS) if entry.figures), None)
    if figures is None:
        return JOBS[job].description
    sample = f" (from a sample of {figures.n_obs:,})" if figures.n_obs < figures.job_n_obs else ""
    ranks = f" on {figures.ranks} ranks" if figures.ranks > 1 else ""
    return f"{figures.job_n_obs:,} cells{sample}{ranks}: {JOBS[job].description}"


def describe_run(run: Run) -> str:
    changed = f" It is NOT the standard, since it differs in: {', '.join(run.changed)}." if run.changed else ""
    return f"Measured on {run.date}, with version {run.version} of the standard.{changed}"


def job_table(run: Run, job: str, kind: Kind) -> Table:
    """A loader that was skipped is named below the table."""
    entries = [entry for entry in run.table(job, kind) if entry.status != "skipped"]
    skipped = [entry.loader for entry in run.table(job, kind) if entry.status == "skipped"]
    rows = list(map(_cells, entries))
    columns = [title for title in (rows[0] if rows else ()) if any(row[title].text for row in rows)]
    notes = [f"{POOR_SHUFFLE} It does not shuffle well."] if any(entry.shuffles_poorly for entry in entries) else []
    for doubt in dict.fromkeys(doubt for entry in entries for doubt in entry.doubts):
        notes.append(f"{IN_DOUBT} {', '.join(entry.loader for entry in entries if doubt in entry.doubts)}: {doubt}.")
    notes += [f"Not installed, or unable to do this job: {', '.join(skipped)}."] if skipped else []
    numbers = [place for place, title in enumerate(columns) if title not in _TEXTS]
    return Table(KINDS[kind], columns, numbers, [[row[title] for title in columns] for row in rows], " ".join(notes))


def job_tables(run: Run, job: str) -> list[Table]:
    defaults, best = (job_table(run, job, kind) for kind in KINDS)
    return [defaults] if defaults.rows == best.rows else [defaults, best]


def checks_table(run: Run) -> Table:
    verdicts = {True: "yes", False: "no", None: ""}
    rows = [list(map(Cell, (check.check, check.found, check.target, verdicts[check.met]))) for check in run.checks]
    return Table("Checks of the CUDA path", ["check", "found", "target", "met"], [], rows)


def sections(run: Run) -> list[tuple[str, str, list[Table]]]:
    """The title, the description and the tables of each part of a run."""
    jobs = [(JOBS[job].title, describe_job(run, job), job_tables(run, job)) for job in JOBS if run.table(job, DEFAULTS)]
    return jobs + ([("The GPU", "what benchmarks/gpu.py found", [checks_table(run)])] if run.checks else [])


def print_run(run: Run) -> None:
    show(f"\n{run.machine}. {describe_run(run)}")
    for title, description, tables in sections(run):
        show(f"\n{title}. {description}.")
        for table in tables:
            show(f"\n{table.heading}:")
            if table.rows:
                wrap = table.columns.index("settings") if "settings" in table.columns else None
                print_table(table.columns, table.texts, table.numbers, wrap)
            if table.note:
                show(table.note)


def write_runs(runs: Sequence[Run], folder: Path, formats: Sequence[str]) -> list[Path]:
    """Write report.html, and report.md if `formats` has "markdown"."""
    folder.mkdir(parents=True, exist_ok=True)
    template = page_template("standard.html")
    texts = {folder / "report.html": template.render(machines=by_machine(runs), sections=sections, about=describe_run)}
    if "markdown" in formats:
        texts[folder / "report.md"] = as_markdown(runs)
    for file, text in texts.items():
        file.write_text(text, encoding="utf-8")
    return list(texts)


def as_markdown(runs: Sequence[Run]) -> str:
    blocks = ["# The standard run"]
    for machine, own in by_machine(runs).items():
        blocks += [f"## {escape_markdown(str(machine))}", *map(_markdown, own)]
    return "\n\n".join(blocks) + "\n"


def _markdown(run: Run) -> str:
    blocks = [escape_markdown(describe_run(run))]
    for title, description, tables in sections(run):
        blocks += [f"### {title}", f"{description}."]
        for table in tables:
            blocks += [f"{table.heading}:", markdown_table(table) if table.rows else "", escape_markdown(table.note)]
    return "\n\n".join(filter(None, blocks))


def _cells(entry: Entry) -> dict[str, Cell]:
    figures = entry.figures
    texts = dict.fromkeys(["converting", "samples/s", "waiting", "mixing", "memory"], "")
    if figures:
        texts["converting"] = job_time(figures.converting_seconds) if figures.converting_seconds else ""
        texts["samples/s"] = short(figures.samples_per_sec)
        texts["waiting"] = "" if figures.wait_share is None else f"{figures.wait_share:.0%}"
        texts["mixing"] = "" if figures.mixing is None else f"{figures.mixing:.2f}"
        texts["memory"] = "" if figures.peak_memory_mb is None else human_size(round(1e6 * figures.peak_memory_mb))
    return {
        "#": Cell(entry.rank or NO_RANK),
        "loader": Cell(entry.loader),
        "whole job": Cell(marked_time(entry), figures.job_seconds if figures else None),
        **{title: Cell(text) for title, text in texts.items()},
        "store": Cell(entry.store),
        "settings": Cell(entry.settings),
    }
