"""The field's results as one small CSV, and the tables and the figure that are made of it.

python benchmarks/field_table.py    rewrites the manual's tables and figure from benchmarks/field.csv
"""

import math
from pathlib import Path

import pandas as pd

from bench.report.formatting import duration, short
from bench.report.plotting import axis, layout, scale
from bench.results.claims import MIN_MIXING, has_short_window, has_small_sample, shuffle_fault
from bench.results.estimator import Comparison, Series, centre
from bench.results.ranking import ranks_of
from bench.system.disk import human_size

ROOT = Path(__file__).parents[1]
PUBLISHED, MANUAL, FIGURE = ROOT / "benchmarks/field.csv", ROOT / "docs/field.md", ROOT / "docs/field.svg"
CACHES = {"warm": "warm", "out_of_core": "out of core"}
JOBS = ("all genes", "model")
OF_A_TRIAL = ["samples_per_sec", "first_epoch_samples_per_sec", "wait_share", "mixing", "peak_memory_mb"]
METRICS = [*OF_A_TRIAL, "store_size_mb", "conversion_seconds"]
FLAGS = ["shuffles_badly", "short_window", "small_sample", "other_cache_state"]
CASE = ["cache", "job", "loader", "settings"]
DEFAULTS = "defaults"


def own_settings(result):
    """The settings of the loader and its store that its command gave."""
    given = (argument.partition("=") for argument in result.arguments)
    return {key: value for key, _, value in given if key == "store" or key.startswith(("loader.", "store."))}


def reached(result, cache):
    return result.config["page_cache"] == cache and str(result.conditions.page_cache).startswith(cache)


def as_rows(results):
    """A row for each trial."""
    rows = []
    for result in results:
        settings = " ".join(f"{key}={value}" for key, value in own_settings(result).items())
        row = {
            "cache": result.config["page_cache"],
            "job": JOBS[result.conditions.job is not None],
            "loader": result.loader,
            "settings": settings.replace("loader.", "") or DEFAULTS,
            "store": result.conditions.store,
            "status": result.outcome,
            "n_obs": result.dataset.n_obs,
        }
        if result.status == "ok":
            row["shuffles_badly"] = int(bool(shuffle_fault(result, MIN_MIXING)))
            row["short_window"] = int(has_short_window(result))
            row["small_sample"] = int(row["cache"] == "out_of_core" and has_small_sample(result))
            row["other_cache_state"] = int(not reached(result, row["cache"]))
            row["stands_in_for"] = result.conditions.writer_stood_in_for
        trials = [trial.metrics for trial in result.trials] if result.status == "ok" else [{}]
        for of_trial in trials:
            metrics = result.metrics | {name: of_trial[name] for name in OF_A_TRIAL if name in of_trial}
            rows.append(row | {name: round(metrics[name], 2) for name in METRICS if name in metrics})
    return pd.DataFrame(rows).reindex(columns=[*CASE, "store", "status", "n_obs", *METRICS, *FLAGS, "stands_in_for"])


def cases_of(trials):
    """A row for each case, with its figures as a report has them. It has a flag or a bad status if any trial does."""
    how = dict.fromkeys(METRICS, "median") | dict.fromkeys([*FLAGS, "n_obs"], "max")
    how |= dict.fromkeys(["samples_per_sec", "first_epoch_samples_per_sec"], lambda rates: centre(list(rates)))
    how["wait_share"] = lambda shares: 1 - centre(list(1 - shares))
    how |= {"store": "first", "stands_in_for": "first", "status": lambda own: min(own, key="ok".__eq__)}
    by_case = trials.groupby(CASE, as_index=False, sort=False)
    cases = by_case.agg(how).assign(rates=by_case["samples_per_sec"].agg(list)["samples_per_sec"])
    return cases.assign(rate=cases["samples_per_sec"].where(cases["status"] == "ok"))


def best_of(cases):
    """Each loader's fastest case in each regime, among those that shuffle well if any does. The fastest comes first."""
    ordered = cases.sort_values(["short_window", "shuffles_badly", "rate"], ascending=[True, True, False])
    return ordered.drop_duplicates(["cache", "job", "loader"]).sort_values("rate", ascending=False)


def cell(case):
    if case.status != "ok":
        return case.status
    marks = "".join(mark for mark, flag in zip("†?‡§", FLAGS, strict=True) if getattr(case, flag))
    return short(case.rate) + marks


def markdown(columns, n_texts, rows):
    alignments = ["---"] * n_texts + ["--:"] * (len(columns) - n_texts)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [columns, alignments, *rows])


def ranks(cases):
    """By their loaders, as the report would rank these cases, which took turns."""
    tiers = Comparison([Series(rates, list(map(str, range(len(rates))))) for rates in cases["rates"]]).tiers()
    return ranks_of(list(cases["loader"].iloc[sorted(tier)]) for tier in tiers)


def rates_table(cases, cache):
    """A row for each loader that has a rate. Out of core it shows the model, and warm the first epoch."""
    cases = cases[cases["cache"] == cache]
    plain, with_model = (cases[cases["job"] == job] for job in JOBS)
    best = best_of(plain[plain["rate"].notna()])
    at_defaults, with_model = plain[plain["settings"] == DEFAULTS].set_index("loader"), with_model.set_index("loader")
    rows = []
    for loader, rank in ranks(best).items():
        case = best.set_index("loader").loc[loader]
        settings = case.settings if case.settings == DEFAULTS else f"`{case.settings}`"
        row = [rank, f"`{loader}`", settings, cell(at_defaults.loc[loader]), cell(case)]
        row += [f"{case.mixing:.2f}", human_size(1e6 * case.peak_memory_mb)]
        if with_model.empty:
            first = case.first_epoch_samples_per_sec
            row.append("" if pd.isna(first) else short(first))
        else:
            training = with_model.loc[loader]
            row += [cell(training), f"{training.wait_share:.0%}" if training.status == "ok" else ""]
        rows.append(row)
    last = ["first epoch"] if with_model.empty else ["with the model", "waiting"]
    return markdown(["#", "loader", "its best settings", "defaults", "best", "mixing", "memory", *last], 3, rows)


def conversion_table(cases):
    """Out of core and with all genes. Each store is held against cases that read the files in place."""
    usable = cases[(cases["cache"] == "out_of_core") & (cases["job"] == JOBS[0]) & cases["rate"].notna()]
    in_place = usable[usable["conversion_seconds"].isna() & (usable["shuffles_badly"] == 0)]
    rows = []
    for _, case in best_of(usable[usable["conversion_seconds"].notna()]).iterrows():
        time = duration(case.conversion_seconds) + ("" if pd.isna(case.stands_in_for) else "¶")
        costs = [time, human_size(1e6 * case.store_size_mb), cell(case)]
        epochs = [epochs_to_pay(case, rivals) for rivals in (in_place[in_place["loader"] == case.loader], in_place)]
        rows.append([f"`{case.loader}`", f"`{case.store}`", *costs, *epochs])
    titles = ["conversion", "disk", "samples/s", "epochs to pay, against itself", "against the best in place"]
    return markdown(["loader", "store", *titles], 2, rows)


def epochs_to_pay(case, rivals):
    if rivals.empty:
        return ""
    saved_in_an_epoch = case.n_obs * (1 / rivals["rate"].max() - 1 / case.rate)
    return f"{math.ceil(case.conversion_seconds / saved_in_an_epoch):,}" if saved_in_an_epoch > 0 else "never"


def tables(trials):
    cases = cases_of(trials)
    return {cache: rates_table(cases, cache) for cache in CACHES} | {"conversion": conversion_table(cases)}


def figure(trials):
    """Each loader's best rate with all genes, in both states of the cache."""
    best = best_of(cases_of(trials))
    best = best[(best["job"] == JOBS[0]) & best["rate"].notna()]
    order = list(best[best["cache"] == "out_of_core"]["loader"])
    order += [loader for loader in dict.fromkeys(best["loader"]) if loader not in order]
    traces = []
    for (cache, name), colour, symbol in zip(
        CACHES.items(), ("#E69F00", "#0072B2"), ("circle-open", "circle"), strict=True
    ):
        own = best[best["cache"] == cache]
        marker = {"color": colour, "symbol": symbol, "size": 10, "line": {"width": 2}}
        traces.append(
            {"name": name, "x": list(own["rate"]), "y": list(own["loader"]), "mode": "markers", "marker": marker}
        )
    rows = axis("", categoryorder="array", categoryarray=order[::-1])
    return {
        "data": traces,
        "layout": layout(axis("samples_per_sec", **scale(best["rate"])), rows, 120 + 24 * len(order)),
    }


def with_tables(page, trials):
    """The manual's page, with each table put between the two comments that bear its name."""
    for name, table in tables(trials).items():
        before, start, rest = page.partition(f"<!-- {name} -->\n")
        page = f"{before}{start}{table}\n{rest[rest.index('<!-- end -->') :]}"
    return page


def draw(trials, path):
    import kaleido

    drawn = figure(trials)
    options = {"format": "svg", "width": 800, "height": drawn["layout"]["height"]}
    kaleido.write_fig_sync(drawn, path, opts=options, kopts={"mathjax": False})


def publish(trials):
    trials.to_csv(PUBLISHED, index=False, float_format="%.10g")
    MANUAL.write_text(with_tables(MANUAL.read_text(), trials))
    draw(trials, FIGURE)


def write(results, folder):
    """Save the CSV, the tables and the figure in the folder, and print the tables."""
    trials = as_rows(results)
    trials.to_csv(folder / "field.csv", index=False, float_format="%.10g")
    page = "\n\n".join(f"## {CACHES.get(name, name)}\n\n{table}" for name, table in tables(trials).items())
    (folder / "field.md").write_text(page + "\n")
    print(f"\n{page}\n\ndocs/field.md explains the marks. These tables, field.csv and field.svg are in {folder}.")
    draw(trials, folder / "field.svg")
    return trials


if __name__ == "__main__":
    publish(pd.read_csv(PUBLISHED))
