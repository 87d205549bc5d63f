"""Makes an environment from its Gymnasium id, and says what is wrong with an id or an argument."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from tjpo_gym.contract.imports import make_importable
from tjpo_gym.errors import InputError, require_choice, require_integer

_WORDS_FOR_NO = ("no", "off", "n", "false", "none")


def make_by_id(env_id: str, kwargs: dict[str, Any]) -> gymnasium.Env:
    if not env_id:
        raise InputError("name an environment with --env, or a file of prompts with --dataset.")
    if not re.fullmatch(r"(\w[\w.]*:)?[^:]+", env_id):
        raise InputError(f"env must be a Gymnasium id, such as Name-v0 or module:Name-v0; got {env_id!r}.")
    require_integer("max_episode_steps", kwargs.get("max_episode_steps", 1), 1)
    if ":" in env_id:
        make_importable(env_id.partition(":")[0])
    try:
        env = gymnasium.make(env_id, disable_env_checker=True, **kwargs)
    except ModuleNotFoundError as error:
        missing = getattr(error.__cause__ or error, "name", None)
        if not f"{env_id.rpartition(':')[0]}.".startswith(f"{missing}."):
            raise  # The environment's own code lacks something, and its traceback says where.
        raise InputError(
            f"environment {env_id!r} cannot be made: there is no module {missing!r} here; leave out any .py."
        ) from error
    except gymnasium.error.Error as error:
        hint = "An id of your own is module:Name-v0, where the module calls gymnasium.register."
        raise InputError(f"environment {env_id!r} cannot be made: {error} {hint}") from error
    except TypeError:
        _check_argument_names(env_id, kwargs)
        raise
    with closed_on_error(env):
        for name in ("observation_space", "action_space"):
            if not hasattr(env, name):
                raise InputError(f"environment {env_id!r} has no {name}; set it to tjpo_gym.spaces.String().")
        for name, value in kwargs.items():
            says_no = isinstance(value, str) and value.lower() in _WORDS_FOR_NO
            if says_no and isinstance(getattr(_parameters(env_id).get(name), "default", None), bool):
                raise InputError(f"the argument {name} of {env_id} is the string {value!r}, which is true; give False.")
    return env


@contextmanager
def closed_on_error(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """Close the environment if it cannot be checked or wrapped, since nobody else will get hold of it."""
    try:
        yield env
    except BaseException:
        env.close()
        raise


def _parameters(env_id: str) -> Mapping[str, inspect.Parameter]:
    entry_point: Any = gymnasium.spec(env_id.rpartition(":")[2]).entry_point
    return inspect.signature(load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point).parameters


def _check_argument_names(env_id: str, kwargs: dict[str, Any]) -> None:
    parameters = _parameters(env_id)
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in kwargs:
            require_choice(f"an argument of {env_id}", name, parameters)
