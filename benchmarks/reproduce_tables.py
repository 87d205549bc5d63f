"""Writes a suite's tables and plots into its marked section of results.md, and its sweep into a CSV file."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, median_low

from rollout_picture import draw_rollouts

from experiments import BASELINE, Suite
from tjpo_gym.scripts.page.charts import success_against_diversity
from tjpo_gym.scripts.page.results import Estimate, SeedGroup, read_result


def write_tables(suite: Suite, folders: dict[str, list[Path]], docs: Path, sweeps: Path) -> None:
    pools = {name: SeedGroup(name, [read_result(folder) for folder in seeds]) for name, seeds in folders.items()}
    sweep = [pool for name, pool in pools.items() if name.endswith("on training tasks")]
    plain = [pool for pool in pools.values() if pool not in sweep and not pool.evaluated[0]["intervention"]]
    baseline = next(pool for pool in plain if pool.label.startswith(BASELINE[0]))
    parts = [table(*_outcomes(suite, plain)), _ratios(suite, plain, baseline)]
    for name in suite.interventions:
        under = [pool for pool in pools.values() if pool.evaluated[0]["intervention"] == name]
        columns = {"pass@8": "pass_at_all"}
        if suite.cases:
            columns["With the worst one blocked"] = "worst"
            for figures in (figures for pool in under for figures in pool.evaluated):
                figures["worst"] = min(part["success"] for part in figures["by_category"]["blocked"].values())
        rows = [[p.label, cell(p.success()), *(cell(p.estimate(key)) for key in columns.values())] for p in under]
        parts.append(table([f"{under[0].evaluated[0]['tasks']} cases", "Success", *columns], rows))
    sweeps.mkdir(parents=True, exist_ok=True)
    with (sweeps / f"{suite.name}.csv").open("w", encoding="utf-8", newline="") as file:
        headings, rows = _outcomes(suite, sweep)
        csv.writer(file, lineterminator="\n").writerows([headings, *rows])
    (docs / "images").mkdir(parents=True, exist_ok=True)
    picture = f"images/{suite.name}.svg"
    if suite.draws_rollouts:
        names = {"GiGPO": baseline.label, "TJPO": next(one.label for one in plain if one.label.startswith("TJPO"))}
        routes = [figures["distinct_routes"] or 0 for figures in pools[names["TJPO"]].evaluated]
        seed = routes.index(median_low(routes))
        shown = {method: [folders[name][seed], folders[f"{name}, disruption"][seed]] for method, name in names.items()}
        (docs / picture).write_text(draw_rollouts(shown), encoding="utf-8")
    elif not suite.on_routes:
        svg = success_against_diversity(plain, suite.descriptors[0], with_legend=True)
        (docs / picture).write_text(svg, encoding="utf-8")
        parts.insert(2, f"![Success against diversity]({picture})")

    write_block(docs, suite.name, "reproduce.py", parts)


def write_block(docs: Path, name: str, script: str, parts: Sequence[str]) -> None:
    page = docs / "results.md"
    start, end = f"<!-- {name}: written by {script} -->", f"<!-- end of {name} -->"
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    text += "" if start in text else f"\n{start}\n{end}\n"
    before, after = text.partition(start)[0], text.partition(end)[2]
    page.write_text("\n\n".join([before + start, *parts, end + after]), encoding="utf-8")


def _outcomes(suite: Suite, pools: Sequence[SeedGroup]) -> tuple[list[str], list[list[str]]]:
    descriptors = () if suite.has_coverage else suite.descriptors  # Coverage does not aim at their distances.

    def cells(pool: SeedGroup) -> Iterator[str]:
        yield from (pool.label, cell(pool.success()))
        for key in ("mean_length", "distinct_routes"):
            yield cell(pool.estimate(key), 2, interval=suite.on_routes)
        for name in descriptors:
            yield from (cell(pool.diversity(name)), cell(pool.diversity(name, "routes"), interval=False))

    headings = [heading for name in descriptors for heading in (f"`{name}`", "on routes")]
    return ["Setting", "Success", "Length", "Routes", *headings], [list(cells(pool)) for pool in pools]


def _ratios(suite: Suite, pools: Sequence[SeedGroup], baseline: SeedGroup) -> str:
    """Each credit by the score that it aims at, against GiGPO from the same warm start."""
    rows = []
    for pool in pools:
        if named := re.match(r"TJPO, (\w+) `(\w+)`", pool.label):
            score, descriptor = named.groups()
            pairs = list(zip(pool.evaluated, baseline.evaluated, strict=True))
            ours, base = zip(*([suite.aim(f, descriptor, score) or 0 for f in pair] for pair in pairs), strict=True)
            by_seed = ", ".join(f"{one / other:.2f}" if other else "-" for one, other in zip(ours, base, strict=True))
            points = 100 * fmean(one["success"] - other["success"] for one, other in pairs)
            ratio = f"{fmean(ours) / fmean(base):.2f}" if any(base) else "-"
            rows.append([pool.label, ratio, by_seed, str(suite.paper.get((descriptor, score), "-")), f"{points:+.1f}"])
    aim = "Routes" if suite.on_routes else "Its own score"
    return table(["Setting", f"{aim} over GiGPO's", "By seed", "The paper's", "Points of success"], rows)


def cell(estimate: Estimate | None, digits: int = 3, *, interval: bool = True) -> str:
    if estimate is None:
        return "-"
    if not interval or not estimate.interval:
        return f"{estimate.mean:.{digits}f}"
    margin = estimate.margin or (estimate.interval[1] - estimate.interval[0]) / 2
    return f"{estimate.mean:.{digits}f} ± {margin:.{digits}f}"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])
