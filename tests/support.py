"""Small environments and records that several test files use."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium
from gymnasium.wrappers import TimeLimit

from tjpo_gym import Episode, Group, Step
from tjpo_gym.agents import TrainConfig, train
from tjpo_gym.envs.sokoban.drawing import level_from_id
from tjpo_gym.envs.sokoban.levels import split_of
from tjpo_gym.scripts.main import main
from tjpo_gym.spaces import String
from tjpo_gym.wrappers import AnchorState, DescriptorFeatures, HistoryPrompt, ParseAction

SOKOBAN = "tjpo_gym/Sokoban-v0"
# The box goes up once; the player gets under it by left-left-up, left-up-left or up-left-left.
THREE_WAYS = "######|#.---#|#$---#|#----#|#--@-#|######"


class Walk(gymnasium.Env):
    """A walk from 0 to a goal that the seed picks. It offers none of the optional items."""

    observation_space = String()
    action_space = String(examples=("forward", "back"))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.place, self.received = int(self.np_random.integers(1, 4)), 0, []
        return self.text(), self.info()

    def step(self, action):
        self.received.append(action)
        self.place += {"forward": 1, "back": -1}.get(action, 0)
        won = self.place == self.goal
        return self.text(), float(won), won, False, self.info()

    def text(self):
        return f"at {self.place} of {self.goal}"

    def info(self):
        return {}


def sokoban_at(board, **kwargs):
    """An environment that has been reset to a board of our own, with the observation and info."""
    level = level_from_id(board)
    size, boxes = (level.room.height, level.room.width), len(level.position.boxes)
    env = gymnasium.make(SOKOBAN, size=size, boxes=boxes, split=split_of(level), **kwargs)
    return env, *env.reset(seed=0, options={"task_id": board})


def full_stack(env=None, limit=15):
    env = env or gymnasium.make(SOKOBAN)
    env = DescriptorFeatures(env, env.get_wrapper_attr("descriptors"))
    return HistoryPrompt(TimeLimit(ParseAction(AnchorState(env, key="state")), limit))


def play(board, commands):
    env, observation, info = sokoban_at(board)
    steps = []
    for command in commands.split():
        after, reward, _, _, step_info = env.step(command)
        steps.append(Step(after, command, reward, step_info))
    return Episode(board, observation, info, tuple(steps), bool(steps) and steps[-1].info["is_success"])


def group_of(task_id, plays):
    """Episodes on the board with three ways, under another id."""
    return Group(task_id, [replace(play(THREE_WAYS, commands), task_id=task_id) for commands in plays])


def tjpo(arguments):
    """Runs the command in this process, and returns its exit status."""
    try:
        return main(arguments.split())
    except SystemExit as stop:
        return stop.code


def chatty(model, pretrained_name):
    """A copy of the small model with SmolLM2's chat template."""
    from transformers import AutoTokenizer

    folder = Path(shutil.copytree(model, "chatty"))
    (folder / "chat_template.jinja").write_text(AutoTokenizer.from_pretrained(pretrained_name).chat_template)
    return str(folder)


def quick_run(**settings):
    """Train a very small model for no time, in the folder `run`. The functions that `train` takes are passed on."""
    own = {name: settings.pop(name) for name in ("advantage", "loss", "make_env", "engine") if name in settings}
    small = {"iterations": 0, "groups": 2, "group_size": 4, "eval_tasks": 2, "eval_rollouts": 2, "eval_before": False}
    small |= {"tiny_layers": 1, "tiny_width": 16, "warm_start_tasks": 8, "max_reply_tokens": 4, "out": Path("run")}
    return train(TrainConfig(**small | settings), **own)


def figures_in(folder):
    return json.loads(Path(folder, "eval.json").read_bytes())


def files_with(text, folder):
    return sorted(
        path.name for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()
    )
