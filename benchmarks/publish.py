"""Write the tables and the picture of the README and the manual from results/. Run it after adding a folder there."""

import re
from html import escape
from pathlib import Path

from bench.report.formatting import short
from bench.report.standard import KINDS, as_markdown, marked_time
from bench.report.tables import escape_markdown
from bench.results.standard import BEST, DEFAULTS, JOBS, by_machine, load_runs

ROOT = Path(__file__).parents[1]
OURS, THEIRS = "#0072b2", "#8c96a0"
ROW, BARS_START, LONGEST_BAR = 20, 255, 380  # In pixels.
BARS = 4
LABELS = {
    "one_pass": "One pass over gzip",
    "many_epochs": "100 epochs of a VAE",
    "corpus": "One pass, unlike files",
    "converted": "Convert, then 10 epochs",
    "node": "One pass, several ranks",
}


def matrix(run, kind, with_rates):
    """A row for each job, and a column for each loader. Those of the first rank are bold."""
    loaders = list(dict.fromkeys(entry.loader for entry in run.entries))
    lines = [["job", "cells", *(f"`{loader}`" for loader in loaders)], ["---", *["--:"] * (1 + len(loaders))]]
    for job in JOBS:
        entries = {entry.loader: entry for entry in run.table(job, kind)}
        n_obs = next(entry.figures.job_n_obs for entry in entries.values() if entry.figures)
        lines.append([LABELS[job], short(n_obs), *(cell(entries[loader], with_rates) for loader in loaders)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(entry, with_rates):
    if entry.status == "skipped":
        return "n/a"
    time = f"**{marked_time(entry)}**" if entry.rank in ("1", "1=") else marked_time(entry)
    return f"{time} ({short(entry.figures.samples_per_sec)})" if with_rates and entry.figures else time


def heading(run):
    return f"{escape_markdown(str(run.machine))}, on {run.date}"


def readme_tables(runs):
    return "\n\n".join(f"{heading(run)}:\n\n{matrix(run, BEST, with_rates=False)}" for run in runs)


def manual_tables(runs):
    blocks = []
    for run in runs:
        blocks.append(f"### {heading(run)}")
        for kind in (DEFAULTS, BEST):
            blocks += [f"{KINDS[kind]}:", matrix(run, kind, with_rates=True)]
    return "\n\n".join(blocks)


def picture(run):
    """The quickest loaders in each job with their best settings, as bars. Each job has a scale of its own."""
    shapes, y = [text(12, 22, f"Time for the whole job: shorter is better. {run.machine}", "bold")], 30
    for job, about in JOBS.items():
        entries = [entry for entry in run.table(job, BEST) if entry.figures][:BARS]
        longest = max(entry.figures.job_seconds for entry in entries)
        y += ROW // 2
        shapes.append(text(12, y + 14, about.title, "bold"))
        for entry in entries:
            width = max(1, round(LONGEST_BAR * entry.figures.job_seconds / longest))
            colour = OURS if entry.loader == "direct" else THEIRS
            shapes.append(text(BARS_START - 135, y + 14, entry.loader))
            shapes.append(f'<rect x="{BARS_START}" y="{y + 3}" width="{width}" height="14" fill="{colour}"/>')
            shapes.append(text(BARS_START + width + 6, y + 14, marked_time(entry)))
            y += ROW
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {y + 12}" width="720" font-family="sans-serif">'
    return "\n".join([start, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def text(x, y, words, weight="normal"):
    return f'<text x="{x}" y="{y}" font-size="13" font-weight="{weight}" fill="#222">{escape(words)}</text>'


def with_tables(page, tables):
    return re.sub(r"(?s)(?<=<!-- results -->\n).*?(?=<!-- end -->)", lambda _: f"{tables}\n", page.read_text())


def files():
    """What each file should hold. A machine is shown by its newest run, and the picture is of the newest of all."""
    runs = list(load_runs([ROOT / "results"]).values())
    newest = [own[0] for own in by_machine(run for run in runs if run.entries).values()]
    return {
        ROOT / "README.md": with_tables(ROOT / "README.md", readme_tables(newest)),
        ROOT / "docs/field.md": with_tables(ROOT / "docs/field.md", manual_tables(newest)),
        ROOT / "docs/standard.svg": picture(newest[0]),
        ROOT / "results/README.md": as_markdown(runs),
    }


if __name__ == "__main__":
    for path, content in files().items():
        path.write_text(content)
