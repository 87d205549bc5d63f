"""The arguments of the evaluation's environment: the training's, with those that the run or the caller changes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.contract.conventions import DATASET_ENV
from tjpo_gym.files import TEXT_ENDINGS, ending_of, read_rows
from tjpo_gym.store.sharing import is_withheld, shareable


def eval_kwargs_of(config: TrainConfig) -> dict[str, Any]:
    split = {} if config.eval_split is None else {"split": config.eval_split}
    arguments = config.env_kwargs | split | config.eval_env_kwargs
    if _has_test_file(config):  # Its rows are all evaluated, and those arguments were the training set's.
        inherited = {name: None for name in ("config", "revision") if name in config.env_kwargs}
        return arguments | inherited | config.eval_env_kwargs | {"test_data": arguments["data"]}
    return arguments


def with_test_file(config: TrainConfig) -> TrainConfig:
    """Make a run's separate test file its dataset's `test_data`, so that training takes all other questions."""
    is_read_otherwise = config.eval_env_kwargs.keys() & {"config", "revision", "prompt_column"}
    if not _has_test_file(config) or is_read_otherwise or config.env_kwargs.get("as_in_format_1"):
        return config
    others = dict(config.eval_env_kwargs)
    return replace(config, env_kwargs=config.env_kwargs | {"test_data": others.pop("data")}, eval_env_kwargs=others)


def with_arguments(config: TrainConfig, given: Mapping[str, Any]) -> TrainConfig:
    """Add arguments for the evaluation to a stored run's. One that the run withholds is the training's again too."""
    again = {name: value for name, value in given.items() if is_withheld(config.env_kwargs.get(name))}
    if config.env == DATASET_ENV:  # The training set is opened too, and its own functions may be gone.
        again |= {name: given[name] for name in given.keys() & {"reward", "reward_weights", "tools", "mcp", "program"}}
    is_new_data = config.env == DATASET_ENV and "data" in again and "split" not in given
    if is_new_data and not _is_what_was_withheld(given["data"], config.env_kwargs["data"]):
        # All of these rows are evaluated. Since the training's are unknown, none counts as held out.
        again |= {"split": "all", "test_data": None}
        given = {"test_data": given["data"], **given}
    return replace(config, env_kwargs=config.env_kwargs | again, eval_env_kwargs=config.eval_env_kwargs | dict(given))


def _has_test_file(config: TrainConfig) -> bool:
    """Say whether a dataset's test split is other data than those that it trains on."""
    if config.env != DATASET_ENV or config.eval_env_kwargs.get("split", config.eval_split) != "test":
        return False
    trained = config.env_kwargs.get("data")
    tested = config.eval_env_kwargs.get("data")
    if isinstance(trained, str | Path) and isinstance(tested, str | Path):
        return Path(trained).expanduser().resolve() != Path(tested).expanduser().resolve()
    return tested is not None and tested is not trained


def _is_what_was_withheld(data: Any, mark: Any) -> bool:
    if isinstance(data, str | Path):
        if str(mark).endswith(f">/{Path(data).name}"):
            return True
        if ending_of(data) in TEXT_ENDINGS:
            data = read_rows(Path(data).expanduser())
    return bool(shareable(data, "data") == mark)
