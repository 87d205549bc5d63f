"""The warm start: supervised fine-tuning (SFT) on the expert's play, on random replies or on a file of the user's."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from tqdm import trange

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.held_out import HeldOutPrompts
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.optim.optimizer import clip_gradients, lr_schedule, make_adam, require_finite_update
from tjpo_gym.agents.policy.base import LanguagePolicy, TokenizedReply
from tjpo_gym.agents.run.run import Run
from tjpo_gym.chat.history import Chat, History, with_system_prompt
from tjpo_gym.chat.logs import in_call_order, one_call_each, read_message, read_tools, text_of
from tjpo_gym.contract.conventions import listed_actions, optional_attribute, raw_observation, without_wrappers
from tjpo_gym.errors import InputError, warn
from tjpo_gym.files import read_json_lines
from tjpo_gym.hashing import derive_seed
from tjpo_gym.probing.probe import Probed, random_command
from tjpo_gym.records import Episode, Info, Message, Policy, Reply, Turn, decision_points
from tjpo_gym.replies import ReplyFormat, as_call
from tjpo_gym.rollout.players import Expert, ExpertActions, random_player
from tjpo_gym.store.evaluations import episode_from_record
from tjpo_gym.text import printable
from tjpo_gym.wrappers.ways import with_tag

_TASKS_AT_ONCE = 256
# Only these turns teach a model to read a constraint, and they are few: on ALFWorld, about one in forty.
_REPEATS_WHERE_A_CONSTRAINT_MATTERS = 12
_NAME_OR_NUMBER = re.compile(r"\w*\d\w*|(?<=[a-z,:] )[A-Z]\w+")
_TURNS_KEPT_TOGETHER = 4  # Turns of a conversation share their prefix, if they are in one batch.


class Example(NamedTuple):
    """A prompt, its admissible commands, and the SFT target: a command, a whole message, or None if there is none."""

    prompt: str
    commands: tuple[str, ...]
    target: str | Message | None
    repeats: int = 1  # In each pass over the examples.


class Demonstrations(NamedTuple):
    examples: list[Example]  # They are distinct.
    held_out_rows: int = 0  # The rows of the user's file that were left out, because they hold held-out tasks.


def gather_demonstrations(config: TrainConfig, environments: Environments) -> Demonstrations:
    """Gather the turns to imitate. With no warm start, they are random ones, for the tiny tokenizer alone."""
    if config.warm_start_steps and config.warm_start_data:
        return _read_file(config.warm_start_data.expanduser(), environments)
    write = environments.reply_format.write
    make_env: Callable[[], gymnasium.Env] = environments.for_warm_start
    player: Policy = partial(random_player, write=write)
    if config.warm_start_steps and config.warm_start_from == "expert":
        make_env = partial(environments.for_warm_start, ExpertActions)
        player = Expert(noise=config.warm_start_noise, write=write)
    elif config.warm_start_steps or (config.replies == "free" and not environments.lists_actions):
        make_env = partial(_probed, environments)
        player = _RandomReplies(environments)
    tasks = [derive_seed("warm start", config.seed, index) for index in range(config.warm_start_tasks)]
    examples: dict[Example, None] = {}
    with environments.runner(make_env, group_size=1) as runner:
        for start in trange(0, len(tasks), _TASKS_AT_ONCE, desc="examples", leave=False, disable=None):
            for group in runner.collect(player, tasks[start : start + _TASKS_AT_ONCE]):
                examples |= dict.fromkeys(example for episode in group.episodes for example in _examples_in(episode))
    return Demonstrations(list(examples))


def _probed(environments: Environments) -> gymnasium.Env:
    return Probed(environments.for_warm_start())


class _RandomReplies:
    """Gives well-formed replies at random: an admissible action, else a call, a copied word or a sample."""

    def __init__(self, environments: Environments) -> None:
        self._write = environments.reply_format.write
        self._actions = environments.action_space
        self._values: dict[object, list[str]] = {}  # By the episode's random stream.

    def __call__(self, turns: Sequence[Turn]) -> list[Reply]:
        return [Reply(self._write(str(example.target)), example) for example in map(self._example, turns)]

    def _example(self, turn: Turn) -> Example:
        text = str(raw_observation(turn.observation, turn.info))
        listed = listed_actions(turn.info)
        # Copying any of the latest names and numbers keeps a call natural, and says nothing of which one is wanted.
        latest = self._values[turn.rng] = _NAME_OR_NUMBER.findall(text) or self._values.get(turn.rng, [])
        values = latest + _NAME_OR_NUMBER.findall(str(turn.info.get("task", "")))
        words = values or re.findall(r"\w+", text)
        command = random_command(self._actions, turn.info, turn.rng, words)
        if listed or as_call(command):
            return Example(turn.observation, listed, command)
        verb, *arguments = command.split()
        is_sentence = command.endswith(".")  # As the sample of an environment that only takes answers is.
        if arguments and not is_sentence and not turn.info.get("offered_tools"):
            # A word that a sample has in place of a name or a number is copied, or the model would unlearn copying.
            slots = [at for at, word in enumerate(arguments) if _NAME_OR_NUMBER.search(f"a {word}")]
            for at in slots or [len(arguments) - 1]:
                if values or (words and turn.rng.random() < 0.5):
                    arguments[at] = str(turn.rng.choice(words))
            return Example(turn.observation, (), " ".join([verb, *arguments]))
        # Where there are tools, this is the answer. Elsewhere, a space's few samples alone would leave RL no others.
        copies = words and (turn.info.get("offered_tools") or turn.rng.random() < 0.5)
        return Example(turn.observation, (), str(turn.rng.choice(words)) if copies else command)


def _examples_in(episode: Episode) -> Iterator[Example]:
    for (prompt, info), step in zip(decision_points(episode), episode.steps, strict=True):
        # In a lost episode a random action may have left no way to win, and then the expert's action means nothing.
        target = info.get("expert_action") if episode.success else None
        repeats = _REPEATS_WHERE_A_CONSTRAINT_MATTERS if info.get("constraint_matters") else 1
        yield step.extra or Example(prompt, listed_actions(info), target, repeats)


def _read_file(path: Path, environments: Environments) -> Demonstrations:
    """Read the chats and the won episodes of a file, but for those that hold a held-out task."""
    held_out_ids, held_out_texts = environments.held_out_tasks()
    held_out = HeldOutPrompts(held_out_texts)
    records = read_json_lines(path)
    examples: dict[Example, None] = {}
    left_out = 0
    for number, record in enumerate(records, start=1):
        try:
            if "steps" in record:
                episode = episode_from_record(record)
                if not episode.success:
                    continue
                found = _replayed(episode, environments)
                is_leak = episode.task_id in held_out_ids or str(episode.initial_observation) in held_out
            else:
                found = _turns_of_chat(record, environments)
                is_leak = any(text_of(message) in held_out for message in record["messages"])
            left_out += is_leak
            if not is_leak:
                examples |= dict.fromkeys(found)
        except InputError as error:
            raise InputError(f"{path}, row {number}: {error}") from error
        except (LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path}, row {number} is neither a chat, whose `messages` have `role` and `content`, nor a line of "
                f"episodes.jsonl: {error!r}."
            ) from error
    if records and left_out == len(records):
        raise InputError(f"each row of {path} holds a held-out task; for episodes, use `tjpo eval RUN --split train`.")
    return Demonstrations(list(examples), left_out)


def _turns_of_chat(record: Mapping[str, Any], environments: Environments) -> Iterator[Example]:
    """Yield an example for each of the assistant's replies to the user, under the prompt that RL would give."""
    config = environments.config
    if config.replies != "free":
        raise InputError("chat transcripts list no admissible actions, so they need --replies free.")
    renderer = environments.renderer
    messages = list(map(read_message, record["messages"]))
    roles = [message.role for message in messages]
    starts = [at for at, role in enumerate(roles) if role == "assistant" and "user" in roles[:at]]
    if not starts:
        return
    way = derive_seed("way", [message.content for message in messages]) % (config.ways or 1)

    def tagged(prompt: str) -> str:
        return with_tag(prompt, way) if config.ways else prompt

    opening = with_system_prompt(messages[: starts[0]], config.system_prompt)
    tools = read_tools(record) or environments.tools
    history = History(opening, tools, lambda chat: not renderer or renderer.fits(tagged(chat)))
    for start, end in pairwise([*starts, len(messages)]):
        weight = record["messages"][start].get("weight")
        if weight not in (None, 0, 1):
            raise InputError(f"a message's weight must be 0 or 1; got {weight!r}.")
        whole = in_call_order(messages[start:end])
        turns = one_call_each(whole) if renderer and renderer.takes_one_call else [whole]
        for turn in turns:
            if weight != 0:
                prompt = history.prompt()[0] if config.context == "messages" else messages[start - 1].content
                yield Example(tagged(prompt), (), replace(turn[0], name=""))
            history.add(turn)


def _replayed(episode: Episode, environments: Environments) -> Iterator[Example]:
    """Put a stored episode through this run's wrappers, which may make other prompts of it than it had."""
    reply_format = (environments.renderer or environments).reply_format
    with environments.for_warm_start(partial(_Replay, episode=without_wrappers(episode))) as env:
        prompt, info = env.reset(seed=derive_seed(episode.task_id, [step.action for step in episode.steps]))
        for step in (step for step in episode.steps if step.command):
            commands = [result.command for result in step.results]
            reply = reply_format.parse(step.action, environments.tools or None)
            if list(reply.commands) != commands:  # It was written in another format.
                reply = reply_format.parse(environments.reply_format.write_message(reply_format.message_for(*commands)))
            if step.valid:
                is_free = environments.config.replies == "free"
                yield Example(prompt, listed_actions(info), reply.message if is_free else step.command)
            prompt, *_, info = env.step(reply.text)


class _Replay(gymnasium.Wrapper):
    """Gives a stored episode's observations. The environment under it only lends its rules and tools."""

    def __init__(self, env: gymnasium.Env, episode: Episode) -> None:
        super().__init__(env)
        self._episode = episode
        self._steps = iter(episode.steps)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        is_known = self._episode.task_id in (optional_attribute(self.env, "task_ids") or ())
        self.env.reset(seed=seed, options={"task_id": self._episode.task_id} if is_known else None)
        return self._episode.initial_observation, self._episode.initial_info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        step = next(self._steps)
        return step.observation, step.reward, False, False, step.info


def texts_of(examples: Iterable[Example], reply_format: ReplyFormat) -> Iterator[str]:
    """Yield the prompts and the replies, from which the tiny model's tokenizer is made."""
    for prompt, commands, target, _ in examples:
        yield prompt
        yield from map(reply_format.write, commands)
        if isinstance(target, Message):
            yield reply_format.write_message(target)
        elif not commands:
            yield reply_format.write(target or "")


def sft_targets(policy: LanguagePolicy, examples: Iterable[Example], config: TrainConfig) -> list[TokenizedReply]:
    """Tokenize the replies to imitate."""
    targets = []
    too_long = 0
    misread = []
    unknown = set()
    for prompt, commands, target, repeats in examples:
        if not target:
            continue
        if isinstance(target, Message) and isinstance(prompt, Chat):
            offered = {tool.get("function", tool)["name"] for tool in prompt.tools}
            unknown |= {call.name for call in target.tool_calls} - offered
            if not policy.renderer.can_teach(target, prompt):
                misread.append(target.tool_calls[0].command)
                continue
        fits = policy.renderer.fits(prompt)
        reply = policy.tokenize_reply(prompt, commands, target) if fits else None
        if not fits or (reply and len(reply.prompt + reply.tokens) > (policy.packed.context or math.inf)):
            too_long += 1
        elif reply:
            targets += [reply] * repeats
    if too_long:
        warn(f"the warm start leaves out {too_long} turns that are too long even when cut; see --max-prompt-tokens.")
    if misread:
        warn(
            f"the warm start leaves out {len(misread)} turns whose calls this model's own form cannot hold, as some "
            f"cannot hold null. The first has {printable(misread[0]):.200}"
        )
    if unknown:
        warn(f"the warm start teaches calls of tools that are not offered: {printable(', '.join(sorted(unknown)))}.")
    if targets:
        return targets
    if config.warm_start_data:
        raise InputError(f"{config.warm_start_data} has no assistant's message or won episode that fits in a prompt.")
    raise InputError(
        "the expert won no task by admissible commands; raise warm_start_tasks, mend expert_action(), "
        "or train with warm_start_steps 0."
    )


def train_sft(
    policy: LanguagePolicy, targets: list[TokenizedReply], config: TrainConfig, run: Run, parallel: DataParallel
) -> None:
    """Maximise the likelihood of the targets, under the same constraint, if any, as in sampling."""
    optimizer = make_adam(policy.model, config.warm_start_learning_rate)
    start = run.progress.warm_start_steps
    size = config.warm_start_batch_size
    scheduler = lr_schedule(optimizer, total=config.warm_start_steps, done=start)
    rng = np.random.default_rng(derive_seed("imitation", config.seed))
    block = _TURNS_KEPT_TOGETHER if config.context == "messages" else 1
    starts = (block * index for _ in count() for index in rng.permutation(math.ceil(len(targets) / block)))
    stream = islice((target for at in starts for target in targets[at : at + block]), start * size, None)
    for _ in run.sft_steps(optimizer):
        batch = list(islice(stream, size))
        num_tokens = sum(target.num_scored_tokens for target in batch)
        total = 0.0
        with run.updating():
            for _, logprobs, _ in policy.score(parallel.shard(batch, batch)):
                loss = -logprobs.sum() / num_tokens
                loss.backward()
                total += loss.item()
            parallel.all_reduce_gradients(policy.model)
            grad_norm = clip_gradients(policy.model, config.max_grad_norm)
            total = parallel.all_reduce({"loss": total})["loss"]
            require_finite_update(optimizer, total, grad_norm)
            run.log_sft(loss=total, grad_norm=grad_norm, learning_rate=float(scheduler.get_last_lr()[0]))
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
