"""Puts the report together."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from tjpo_gym.agents.run.files import atomically, reading, writing
from tjpo_gym.errors import InputError
from tjpo_gym.scripts.page import charts
from tjpo_gym.scripts.page.results import Estimate, Pool, pool, read_result
from tjpo_gym.scripts.page.rollouts import tasks_to_show

_SIGNATURE = b'<meta name="generator" content="tjpo-gym">'


def write_report(folders: Sequence[Path], out: Path) -> None:
    if out.is_dir() or (out.exists() and not _is_report(out)):
        raise InputError(f"{out} exists and is no report; give --out the name of a new file.")
    pools = pool([read_result(folder) for folder in {folder.resolve(): folder for folder in folders}.values()])
    evaluations = [figures for one in pools for figures in one.evaluated]
    descriptors = list(dict.fromkeys(name for figures in evaluations for name in figures["diversity"]))
    shown = [
        (index, one, next(r for r in one.results if r.figures)) for index, one in enumerate(pools) if one.evaluated
    ]

    # Everything is escaped but the charts, in which matplotlib has escaped the labels.
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = templates.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")).render(
        pools=pools,
        colour_of=charts.colour_of,
        columns=_columns(pools, descriptors),
        mixed_tasks=len({figures["tasks_hash"] for figures in evaluations if "tasks_hash" in figures}) > 1,
        curves=list(charts.learning_curves(pools)),
        scatters=[charts.success_against_diversity(pools, name) for name in descriptors],
        axes=[chart for name in descriptors if (chart := charts.descriptor_axes(pools, name))],
        breakdowns=_breakdowns(pools),
        shown=shown,
        tasks=tasks_to_show([result.folder for _, _, result in shown]),
    )
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    with atomically(out) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")


def _is_report(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        return _SIGNATURE in file.read(1000)


def _columns(pools: Sequence[Pool], descriptors: Sequence[str]) -> dict[str, list[Estimate | None]]:
    def means(value: Any) -> list[Estimate | None]:
        return [(found := one.estimate(value)) and Estimate(found.mean, None) for one in pools]

    columns = {"Success": [one.success() for one in pools]}
    columns["Any rollout"] = means(lambda figures: max(figures.get("pass_at_k", {}).values(), default=None))
    for heading, key in {"Length": "mean_length", "Invalid": "invalid_rate", "Routes": "distinct_routes"}.items():
        columns[heading] = means(lambda figures, key=key: figures.get(key))
    for name in descriptors:
        columns[name] = [one.diversity(name) for one in pools]
        columns[f"{name} on routes"] = means(
            lambda figures, name=name: figures["diversity"].get(name, {}).get("routes")
        )
    return columns


def _breakdowns(pools: Sequence[Pool]) -> dict[str, dict[str, list[tuple[Estimate, int] | None]]]:
    """For each category, value and pool: the success, and the number of tasks."""
    tables: dict[str, dict[str, list[tuple[Estimate, int] | None]]] = {}
    for index, one in enumerate(pools):
        for category, parts in (one.evaluated[0].get("by_category", {}) if one.evaluated else {}).items():
            for value, part in parts.items():

                def success(figures: Any, category: str = category, value: str = value) -> Any:
                    return figures.get("by_category", {}).get(category, {}).get(value, {}).get("success")

                row = tables.setdefault(category, {}).setdefault(value, [None] * len(pools))
                row[index] = (found := one.estimate(success)) and (found, part["tasks"])
    return tables
