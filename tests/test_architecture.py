import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["tjpo_gym", "wrappers", "agents", "scripts"]


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources(*layers):
    paths = [path for layer in layers for path in (ROOT / layer).rglob("*.py")]
    assert paths
    return paths


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_none_that_builds_on_it(layer):
    later = tuple(f"tjpo_gym.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :])
    assert [(path, name) for path in sources(layer) for name in imports_in(path) if name.startswith(later)] == []


# Each may import only from those on earlier lines of its folder, or on its own line if they are plain modules.
ORDERS = {
    "tjpo_gym": [
        "records errors files garbage hashing spaces text",
        "contract user_cache",
        "replies calling chat",
        "descriptors templates routes diversity advantages credits attempts strategies cases archive coverage",
        "fallbacks metrics audit integrations",
        "rollout store",
        "probing",
        "envs",
    ],
    "agents": [
        "settings presets config",
        "model",
        "rendering",
        "sampling",
        "policy",
        "optim",
        "run",
        "eval_arguments held_out wrapping environments agent export sft evaluation replay serving",
        "trainer",
        "pipeline",
        "launch",
    ],
}


@pytest.mark.parametrize("layer", ORDERS)
def test_imports_between_sub_packages_run_one_way(layer):
    package = "tjpo_gym." if layer == "tjpo_gym" else f"tjpo_gym.{layer}."
    ranks = {f"{package}{name}.": rank for rank, line in enumerate(ORDERS[layer]) for name in line.split()}

    def rank_of(module):
        return min(rank for name, rank in ranks.items() if f"{module}.".startswith(name))

    for path in (path for path in sources(layer) if path != ROOT / layer / "__init__.py"):
        own = rank_of(package + ".".join(path.relative_to(ROOT / layer).with_suffix("").parts))
        assert [name for name in imports_in(path) if name.startswith(package) and rank_of(name) > own] == [], path


def test_setup_cfg_lists_every_package():
    folders = {path.parent.relative_to(ROOT).parts for path in sources(*LAYERS)}
    names = {".".join(("tjpo_gym", *parts[parts[0] == "tjpo_gym" :])) for parts in folders}
    assert sorted(names) == sorted(
        re.findall(r"^    (tjpo_gym[\w.]*)$", (ROOT / "setup.cfg").read_text(), re.MULTILINE)
    )


def test_the_core_and_the_wrappers_import_only_small_libraries():
    paths = [path for path in sources("tjpo_gym", "wrappers") if "envs" not in path.relative_to(ROOT).parts]
    packages = {name.split(".")[0] for path in paths for name in imports_in(path)} - sys.stdlib_module_names
    assert packages == {
        "tjpo_gym",
        "numpy",
        "scipy",
        "gymnasium",
        "jinja2",
        "pydantic",
        "typing_extensions",
        "filelock",
        "openai",
        "psutil",
        "starlette",
        "uvicorn",
        "accelerate",  # Only within TRL's trainer, which has imported it.
    }


def test_no_wrapper_reads_a_private_name_of_another_object():
    for path in sources("wrappers"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) in ("self", "super()"), f"{path}:{node.lineno}"
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                assert not re.fullmatch(r"_[a-z]\w+", node.value), f"{path}:{node.lineno}"


def test_only_the_environments_import_a_game():
    paths = [path for path in sources(*LAYERS) if "envs" not in path.relative_to(ROOT).parts]
    assert [path for path in paths for name in imports_in(path) if name.startswith("tjpo_gym.envs")] == []


def test_wrappers_environments_and_the_command_line_load_without_torch_or_pkg_resources():
    script = """
import sys
import gymnasium, tjpo_gym.wrappers, tjpo_gym.advantages, tjpo_gym.scripts.main
import tjpo_gym.integrations, tjpo_gym.envs.program.env
gymnasium.make("tjpo_gym/Sokoban-v0").reset(seed=0)
tjpo_gym.scripts.train.parse(["sokoban-tiny", "--seed", "7"])
print({"torch", "transformers", "pkg_resources", "matplotlib"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "set()\n"
