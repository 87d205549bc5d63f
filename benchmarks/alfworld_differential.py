"""Plays the same commands on both ALFWorld engines, in each wording, and reports every difference."""

import json
import random
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import distribution
from itertools import zip_longest
from pathlib import Path
from typing import Any

import gymnasium
import tyro
from tqdm import tqdm

from alfworld_expert import SPLITS
from tjpo_gym.envs.alfworld import games
from tjpo_gym.envs.alfworld.notebook import kind_of

ENV = "tjpo_gym/ALFWorld-v0"
# The first release, the templates in the alfworld package, and the files that `alfworld-download` gives.
WORDINGS = ("old", "new", "downloaded")
# What the package's templates changed, so that it can be undone.
_NEW_TO_OLD = {
    "arrive at {r.name}": "arrive at {lend.name}",
    "move {o} to {r}": "put {o} in/on {r}",
    "You move the {o.name} to the": "You put the {o.name} in/on the",
}
_SINK = "(receptacleType ?r SinkType)"


def rules(wording: str, task: str) -> dict[str, str]:
    """The domain and grammar of a game file, made from the files of the alfworld package."""
    folder = Path(str(distribution("alfworld").locate_file("alfworld/data")))
    domain, grammar = ((folder / name).read_text(encoding="utf-8") for name in ("alfred.pddl", "alfred.twl2"))
    if wording != "new":
        domain = domain.replace(f";{_SINK}", _SINK)
    if wording == "downloaded":
        grammar, _, help_action = grammar.partition("action help")
        text = json.loads(help_action.split('"""')[1])["help.feedback"][0]["rhs"]
        grammar += f'action help {{\n    template :: "help";\n    feedback :: "{text}";\n}}\n'
    if wording == "old":
        domain, grammar = domain.partition("(:action help")[0] + ")", grammar.partition("action help")[0]
        for new, old in _NEW_TO_OLD.items():
            grammar = grammar.replace(new, old)
    return {"pddl_domain": domain, "grammar": grammar.replace("UNKNOWN GOAL.", task)}


def sample_games(data_dir: Path | None, count: int, seed: int) -> list[Path]:
    """Game files from each split and task type in turn."""
    piles = defaultdict(list)
    for split in SPLITS:
        folder = games.split_folder(data_dir, split)
        for task_id in games.list_games(folder, None)[0]:
            piles[games.task_type_of(task_id), split].append(folder / task_id / games.GAME_FILE)
    rng = random.Random(seed)
    rounds = zip_longest(*(rng.sample(piles[key], len(piles[key])) for key in sorted(piles)))
    return [path for paths in rounds for path in paths if path][:count]


def compare(path: Path, wording: str, *, steps: int, seed: int) -> tuple[Counter[str], str | None]:
    """What was played, and the first difference, if there was one."""
    game = games.read_game(path)
    if _wording_of(game["grammar"]) != wording:
        game |= rules(wording, game["grammar"].partition("Your task is to: ")[2].partition('"')[0])
    with tempfile.TemporaryDirectory() as data_dir:
        copy = Path(data_dir, "json_2.1.1", "train", *path.parts[-3:])
        copy.parent.mkdir(parents=True)
        copy.write_text(json.dumps(game), encoding="utf-8")
        make = partial(gymnasium.make, ENV, data_dir=data_dir, max_steps=steps)
        with make(engine="fast") as fast, make(engine="textworld") as stock:
            tally: Counter[str] = Counter()
            for command, ours, theirs in _play(fast, stock, random.Random(f"{seed} {path.parent.name} {wording}")):
                if ours != theirs:
                    return tally, f"{path} ({wording} wording), {command!r}:\n  fast:  {ours}\n  stock: {theirs}"
                tally[kind_of(command.strip()) if ours[-1]["action_valid"] else "rejected"] += 1
                tally["wins"] += ours[-1]["is_success"]
            return tally, None


def _wording_of(grammar: str) -> str:
    return "new" if "help.feedback" in grammar else "downloaded" if "action help" in grammar else "old"


def _play(fast: gymnasium.Env, stock: gymnasium.Env, rng: random.Random) -> Iterator[tuple[str, Any, Any]]:
    result: Any = fast.reset(seed=rng.getrandbits(32))
    yield "start", result, stock.reset(seed=0)
    offered: list[str] = []
    # Some games are mostly wandered through, to reach odd states, and others mostly played to win.
    expert_share = rng.choice([0.1, 0.4, 0.7])
    while True:
        commands = result[-1]["admissible_actions"]
        offered += commands
        if rng.random() < expert_share:
            command = fast.get_wrapper_attr("expert_action")()
        elif rng.random() < 0.8:
            # The verb first, or nearly every random command would be a `go to`.
            verb = rng.choice(sorted(set(map(kind_of, commands))))
            command = rng.choice([command for command in commands if kind_of(command) == verb])
        else:
            command = _dubious(rng.choice(commands), rng.choice(offered), rng)
        result = fast.step(command)
        yield command, result, stock.step(command)
        if result[2] or result[3]:
            return


def _dubious(admissible: str, earlier: str, rng: random.Random) -> str:
    operands = admissible.partition(" ")[2].removeprefix("to ")
    verb = rng.choice(["go to", "open", "close", "examine", "use", "take"])
    other_wording = f"move {operands.replace(' in/on ', ' to ')}", f"put {operands.replace(' to ', ' in/on ')}"
    mangled = admissible.upper(), f" {admissible}\n", admissible.replace(" ", "  "), f"{admissible}0", "", "help"
    return rng.choice([earlier, earlier, f"{verb} {operands}", rng.choice(other_wording), rng.choice(mangled)])


def main(
    count: int = 300,
    steps: int = 40,
    seed: int = 0,
    workers: int = 2,
    data_dir: Path | None = None,
    wordings: tuple[str, ...] = WORDINGS,
) -> None:
    """Compare the engines on `count` games in each wording. The exit status is 1 if they differ anywhere."""
    paths = sample_games(data_dir, count, seed)
    total: Counter[str] = Counter()
    differences = 0
    with ProcessPoolExecutor(workers) as pool:
        runs = [pool.submit(compare, path, wording, steps=steps, seed=seed) for path in paths for wording in wordings]
        for run in tqdm(runs, disable=None):
            tally, difference = run.result()
            total += tally
            if difference:
                differences += 1
                print(difference, flush=True)
    episodes, wins = total.pop("start", 0), total.pop("wins", 0)
    print(
        f"{len(paths)} games, {episodes} episodes, {wins} wins, {total.total()} commands: {dict(total.most_common())}"
    )
    print(f"{differences} differences")
    raise SystemExit(differences > 0)


if __name__ == "__main__":
    tyro.cli(main)
