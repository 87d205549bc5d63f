"""public_names.txt lists the public names and flags, so that none changes unnoticed."""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import gymnasium
from gymnasium.envs.registration import load_env_creator

import tjpo_gym
from tjpo_gym.agents.config import SECTIONS
from tjpo_gym.agents.presets import PRESETS
from tjpo_gym.scripts import audit, check, compare, evaluate, export, play, report, serve, settings, solve, train

ROOT = Path(__file__).parent.parent
METHODS = {"GroupRunner": ["collect", "close"], "Pairwise": ["score", "credit"], "Determinantal": ["score", "credit"]}
METHODS |= {"Frequencies": ["events"], "Agent": ["solve", "wrap"], "ReplyFormat": ["find", "write"]}
METHODS |= {"Credit": ["score", "state_dict", "load_state_dict"]}


def with_arguments(name, function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    positional = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    yield f"{name}({', '.join(positional)})"
    yield from (f"{name}({one.name}=)" for one in parameters if one.kind is one.KEYWORD_ONLY)


def in_python():
    packages = [importlib.import_module(f"tjpo_gym.{name}") for name in ("agents", "wrappers")]
    core = [importlib.import_module(f"tjpo_gym.{one.name}") for one in pkgutil.iter_modules([str(ROOT / "tjpo_gym")])]
    for module in (tjpo_gym, *core, *packages):
        for name in getattr(module, "__all__", ()):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(value):
                continue
            yield from [path] if name in ("InputError", "TrainConfig", "Agent") else with_arguments(path, value)
            for method in METHODS.get(name, ()):
                yield from with_arguments(f"{path}.{method}", getattr(value, method))
    for function in (tjpo_gym.integrations.trl.coverage_reward, tjpo_gym.integrations.rllm.coverage_advantages):
        yield from with_arguments(f"{function.__module__}.{function.__name__}", function)
    for name, spec in gymnasium.registry.items():
        if name.startswith("tjpo_gym/"):
            yield from with_arguments(name, load_env_creator(spec.entry_point))


def in_the_command():
    """Each flag of `tjpo train` is also an argument of TrainConfig."""
    yield from (f"tjpo train {preset}" for preset in PRESETS)
    modules = {"train": train, "eval": evaluate, "report": report, "check": check, "play": play}
    for command, module in (
        modules | {"solve": solve, "export": export, "compare": compare, "audit": audit, "serve": serve}
    ).items():
        for field in dataclasses.fields(module.Options):
            is_positional = "Positional" in str(field.type)
            yield f"tjpo {command} " + (field.name.upper() if is_positional else "--" + field.name.replace("_", "-"))
        if module is compare:  # It has the settings of `tjpo train`.
            continue
        for name in settings.names_in(*SECTIONS) if module is train else getattr(module, "SETTINGS", ()):
            flag = name.removeprefix("eval_") if module is evaluate else name
            yield f"tjpo {command} --{flag.replace('_', '-')}"


def test_the_public_names_and_flags_are_the_listed_ones():
    listed = (ROOT / "tests" / "public_names.txt").read_text(encoding="utf-8").splitlines()
    assert sorted([*in_python(), *in_the_command()]) == listed
