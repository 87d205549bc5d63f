"""The Gymnasium environment `tjpo_gym/Dataset-v0`: prompts, reward functions and tools."""

import time
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import wraps
from itertools import count
from typing import Any

import gymnasium

from tjpo_gym.contract.registry import closed_on_error
from tjpo_gym.envs.dataset.completions import Encoder, Exchange, Transcript, completion_of
from tjpo_gym.envs.dataset.rewards import NEEDS_A_REWARD, Rewards
from tjpo_gym.envs.dataset.rows import load_splits
from tjpo_gym.envs.tools.toolbox import Toolbox
from tjpo_gym.errors import InputError, require_integer, require_positive
from tjpo_gym.hashing import fingerprint
from tjpo_gym.records import Info, Score, TrainerState, Unscored
from tjpo_gym.replies import FORMATS, Command, as_call
from tjpo_gym.routes import sketch_of_calls
from tjpo_gym.spaces import String

DEFAULT_TOOL_TIMEOUT = 600.0

# Instances of a class of tools wait here for their rewards. They may have no pickle, and a group stays in one process.
_UNSCORED_INSTANCES: dict[int, Any] = {}
_KEYS = count(1)


class DatasetEnv(gymnasium.Env[str, str]):
    """Poses a row's prompt. A tool call gets its result, and any other reply is the answer, which ends the episode.

    Every episode is scored when it ends. A `GroupRunner` has a group's episodes scored together, by `score_group`.

    Args:
        data: A JSONL, JSON, CSV, TSV or Parquet file, a folder of them, a name on the Hugging Face hub, a sequence of
            dicts, or a dict of such sequences by split.
        reward: A function as TRL takes them, `f(prompts, completions, **columns)`, or several.
        tools: Python functions with type annotations, pairs of a JSON schema and a function, and at most one class as
            TRL's `environment_factory` takes it. Rewards and tools may also be given as `module:attribute`.
        mcp: The URL or the command line of an MCP server, or several.
        program: A function of a row, a base URL and a key, which plays the episode through OpenAI's API. It returns
            the answer or, with no `reward`, the reward. The environment is then a `ProgramEnv`.
        split: "train", "test", "all" or one of the set's own. Where it holds none out, one question in five is a test.
        success_reward: The least total reward of a success, or a dict of the least value by a function's name. By
            default, each function that judges the answer must give 1.
        max_steps: The replies after which an episode is truncated. By default 8, 1 with no tools, or 32 for a program.
        reward_weights: A weight for each reward function. By default, 1.
        prompt_column: The column of the prompts. By default `prompt`, or else `messages`, `question` or `problem`.
        test_data: Other data, which is the split "test". All other questions of `data` are then for training.
        config: The configuration of a set on the hub or in a folder.
        revision: The branch, tag or commit of a set on the hub.
        tool_timeout: The seconds that the calls of one reply may take. By default, a run's `worker_timeout`, or 600.
        as_in_format_1: Read and divide the rows as a stored run of format 1 did.
    """

    has_reward_functions = True
    sketch = staticmethod(sketch_of_calls)

    def __init__(
        self,
        *,
        data: Any = None,
        reward: Any = None,
        tools: Any = (),
        mcp: str | Sequence[str] = (),
        program: Any = None,
        split: str = "train",
        success_reward: float | Mapping[str, float] | None = None,
        max_steps: int | None = None,
        reward_weights: Sequence[float] | None = None,
        prompt_column: str | None = None,
        test_data: Any = None,
        config: str | None = None,
        revision: str | None = None,
        tool_timeout: float | None = None,
        as_in_format_1: bool = False,
    ) -> None:
        if data is None or not (reward or tools):
            raise InputError(NEEDS_A_REWARD)
        if max_steps is not None:
            require_integer("max_steps", max_steps, 1)
        if tool_timeout is not None:
            require_positive("tool_timeout", tool_timeout)
        self.tool_timeout = tool_timeout

        how_to_read: dict[str, Any] = {"prompt_column": prompt_column, "config": config, "revision": revision}
        how_to_read |= {"needs_prompts": False} if program else {}
        splits = load_splits(data, test_data, as_in_format_1=as_in_format_1, **how_to_read)
        self._rows = splits.rows(split)
        self.split = split
        self.task_ids = self._rows.task_ids
        self.questions = self._rows.questions
        self.held_out_questions = splits.held_out_questions
        self._toolbox = Toolbox(tools, mcp, tool_timeout)
        self.tools = self._toolbox.schemas
        self.max_steps = max_steps or (8 if self.tools else 1)
        with closed_on_error(self):
            self._rewards = Rewards(
                reward, reward_weights, success_reward, self._rows, program or self._toolbox.instance
            )
        self.encoder = Encoder()  # A run puts its own here.
        self.observation_space = String()
        self.action_space = String(examples=("I do not know.",))

    # Without the signature of `__init__`, the class would seem to take any argument.
    @wraps(__init__)  # type: ignore[misc]
    def __new__(cls, **arguments: Any) -> Any:
        if arguments.get("program") is None:
            return super().__new__(cls)
        from tjpo_gym.envs.program.env import ProgramEnv  # It builds on this class, and its server is slow to import.

        return super().__new__(ProgramEnv)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, Info]:
        super().reset(seed=seed)
        self._task_id = (options or {}).get("task_id") or self.task_ids[self.np_random.integers(len(self.task_ids))]
        if self._task_id not in self._rows.by_id:
            raise InputError(f"task_id {self._task_id!r} is no row of the split {self.split}; take one from task_ids.")
        row = self._rows.by_id[self._task_id]
        messages = row.messages
        *earlier, last = messages
        self.system_prompt = "\n\n".join(one["content"] for one in earlier if one["role"] in ("system", "developer"))
        self.earlier_messages = [one for one in earlier if one["role"] not in ("system", "developer")]
        self._task_key = fingerprint([(one["role"], one["content"]) for one in messages])
        self._exchanges: list[Exchange] = []
        self._answered_calls: set[str] = set()
        self._changes: list[str] = []  # The calls of tools with state, whose order and number count.
        self.scores_later = False  # A runner sets it after the reset, and then calls `score_group`.
        columns = deepcopy({**row.columns, "prompt": row.prompt}) if self._toolbox.instance is not None else {}
        added = self._toolbox.begin(columns, self.tool_timeout or DEFAULT_TOOL_TIMEOUT)
        return last["content"] + added, self._info()

    def step(self, action: str) -> tuple[str, float, bool, bool, Info]:
        action = self._as_command(action, len(self._exchanges))
        if not self._exchanges or self._exchanges[-1].reply is not action.reply:
            self._exchanges.append(Exchange(action.step, action.reply))
            self._deadline = time.monotonic() + (self.tool_timeout or DEFAULT_TOOL_TIMEOUT)
        call = as_call(action) if self.tools else None
        if call is None:
            return self._ending("", self._info(), answered=True)

        result = self._toolbox.call(call, self._deadline - time.monotonic())
        self._exchanges[-1].calls.append((call, result))
        if result.valid and self._toolbox.has_state(call.name):
            self._changes.append(call.command)
        elif result.valid:
            self._answered_calls.add(call.command)
        info = self._info(action_valid=result.valid)
        if action.position + 1 == len(action.reply.commands) and action.step + 1 >= self.max_steps:
            return self._ending(result.text, info, answered=False)
        return result.text, 0.0, False, False, info

    def _as_command(self, action: str, step: int) -> Command:
        """Without a `ParseAction`, the action is the whole reply."""
        if isinstance(action, Command):
            return action
        return Command(action, FORMATS["tool-calls"].parse(action, self.tools)._replace(commands=[action]), step)

    def transcript(self) -> Transcript:
        """Return what `score_group` needs of the episode that has just ended."""
        self._toolbox.end()
        key = next(_KEYS) if self._toolbox.instance is not None else 0
        if key:
            _UNSCORED_INSTANCES[key] = self._toolbox.instance
        return Transcript(self._task_id, tuple(self._exchanges), key)

    def score_group(self, episodes: Sequence[Unscored], state: TrainerState) -> Callable[[], list[Score]]:
        """Start to score episodes of one task, and return what waits for their scores."""
        completions = []
        for transcript, tokens in episodes:
            instance = _UNSCORED_INSTANCES.pop(transcript.instance_key) if transcript.instance_key else None
            completion = completion_of(transcript, tokens, self.encoder, has_tools=bool(self.tools))
            completions.append(completion._replace(instance=instance))
        return self._rewards.call(self._rows.by_id[episodes[0].transcript.task_id], completions, state)

    def close(self) -> None:
        self._toolbox.close()

    def _ending(self, observation: str, info: Info, *, answered: bool) -> tuple[str, float, bool, bool, Info]:
        if self.scores_later:
            return observation, 0.0, answered, not answered, info
        (score,) = self.score_group([Unscored(self.transcript(), ())], TrainerState())()
        return observation, score.reward, answered, not answered, info | score.info

    def _info(self, *, action_valid: bool = True) -> Info:
        return {
            "task_id": self._task_id,
            "task_key": self._task_key,
            # Without it, two tools that both answer "OK" would lead to one state, and the second look like a loop.
            "state_key": fingerprint([self._task_key, self._answered_calls, *self._changes]),
            "is_success": False,
            "action_valid": action_valid,
        }
