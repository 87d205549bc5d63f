"""The arguments of the evaluation's environment: the training's, with those that the run or the caller changes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.run.sharing import is_data_mark, is_withheld, shareable
from tjpo_gym.files import TEXT_ENDINGS, ending_of, read_rows


def eval_kwargs_of(config: TrainConfig) -> dict[str, Any]:
    split = {} if config.eval_split is None else {"split": config.eval_split}
    arguments = config.env_kwargs | split | config.eval_env_kwargs
    if config.has_test_file:  # Its rows are all evaluated, and those arguments were the training set's.
        inherited = {name: None for name in ("config", "revision") if name in config.env_kwargs}
        return arguments | inherited | config.eval_env_kwargs | {"test_data": arguments["data"]}
    return arguments


def with_arguments(config: TrainConfig, given: Mapping[str, Any]) -> TrainConfig:
    """Add arguments for the evaluation to a stored run's. One that the run withholds is the training's again too."""
    again = {name: value for name, value in given.items() if is_withheld(config.env_kwargs.get(name))}
    rows = config.env_kwargs.get("data")
    if "data" in again and is_data_mark(rows) and not _has_rows(again["data"], rows):
        # These are other rows than those of the training, so all of them are evaluated, and none is known to be new.
        again["split"] = "all"
        given = {"test_data": given["data"], **given} if config.eval_split == "test" else given
    elif "data" in again and "test_data" in config.env_kwargs:  # The evaluation has data of its own.
        given = {name: value for name, value in given.items() if name != "data"}
        if "test_data" in given and "data" in config.eval_env_kwargs:
            given["data"] = given["test_data"]
    return replace(config, env_kwargs=config.env_kwargs | again, eval_env_kwargs=config.eval_env_kwargs | dict(given))


def _has_rows(data: Any, mark: Any) -> bool:
    if isinstance(data, str | Path) and ending_of(data) in TEXT_ENDINGS:
        data = read_rows(Path(data).expanduser())
    return bool(shareable(data, "data") == mark)
