"""The trained agent: a model as a policy, with the prompt and the decoding of its run, and its search for solutions."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from scipy.spatial.distance import cdist
from transformers import PreTrainedTokenizerBase

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.eval_arguments import eval_kwargs_of, with_arguments
from tjpo_gym.agents.model.devices import choose_device, memory_advice
from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.model.precision import uses_bf16
from tjpo_gym.agents.model.pretrained import checkpoint_layers, load_pretrained
from tjpo_gym.agents.policy.base import LanguagePolicy
from tjpo_gym.agents.policy.constrained import ConstrainedPolicy
from tjpo_gym.agents.policy.free_text import FreeTextPolicy
from tjpo_gym.agents.rendering.renderer import Renderer
from tjpo_gym.agents.sampling.engine import Decoding
from tjpo_gym.agents.wrapping import wrap
from tjpo_gym.contract.conventions import listed_actions, tools_of, without_wrappers
from tjpo_gym.contract.registry import make_by_id
from tjpo_gym.descriptors import Descriptor, describe_all
from tjpo_gym.errors import InputError, require_integer, require_number
from tjpo_gym.hashing import derive_seed
from tjpo_gym.probing.descriptor_names import find_descriptors, own_descriptors
from tjpo_gym.records import Episode, Group, Info, Policy, Reply, Turn
from tjpo_gym.replies import Command, Parsed
from tjpo_gym.rollout.runner import GroupRunner
from tjpo_gym.rollout.scoring import TRANSCRIPT
from tjpo_gym.routes import erase_loops, route_of
from tjpo_gym.store import run_folder
from tjpo_gym.store.sharing import is_withheld, require_given
from tjpo_gym.store.trust import require_trust
from tjpo_gym.strategies import with_strategies
from tjpo_gym.wrappers.base import reply_format_of

_ROOM_FOR_A_COMMAND = 64
MAX_REDRAWS = 16


class Agent:
    """A trained model with the prompt, the parsing and the decoding of its run.

    It is also a policy for a `GroupRunner` whose environments `wrap` has made.
    """

    def __init__(self, policy: LanguagePolicy, config: TrainConfig, untrusted_folder: Path | None = None) -> None:
        self.policy = policy
        self.config = config
        self._untrusted_folder = untrusted_folder  # From which `config` came.
        self._sampler = lru_cache(maxsize=1)(lambda decoding: policy.decoded_with(decoding).sampler())

    def __call__(self, turns: Sequence[Turn]) -> Sequence[Reply]:
        if not all("prompt_cut" in turn.info for turn in turns):
            raise InputError("the agent was given a bare observation; make each environment by agent.wrap(env).")
        return self._sampler(self.policy.decoding)(turns)

    def solve(
        self,
        env: gymnasium.Env,
        *,
        seed: int = 0,
        task_id: str | None = None,
        tries: int = 8,
        way: int | None = None,
        temperature: float | None = None,
        avoid: str | Sequence[str] | None = None,
    ) -> list[Episode]:
        """Play one task several times, and return a good episode for each strategy found, the most different first.

        Args:
            env: The bare environment. It is reset for each try, and left open.
            seed: Decides the samples and, without a `task_id`, the task.
            task_id: The task to play.
            tries: The most episodes to play. Try i takes way i mod the run's ways.
            way: Play only this way, from 0.
            temperature: 0 takes the likeliest token. By default, that of the run's evaluation.
            avoid: No command that contains this text, or one of these, in any case of letters, is executed.
        """
        require_integer("seed", seed, 0)
        require_integer("tries", tries, 1)
        decoding = self.policy.decoding
        if temperature is not None:
            require_number("temperature", temperature, 0)
            decoding = decoding._replace(temperature=temperature)
        if not decoding.temperature:  # More tries would only repeat these.
            tries = min(tries, self.config.ways or 1) if way is None else 1
        if not isinstance(env, gymnasium.Env) or reply_format_of(env):
            raise InputError(f"env must be a Gymnasium environment without this package's wrappers; got {env!r}.")
        avoiding = Avoiding(env, () if avoid is None else avoid)
        parse = self.policy.renderer.reply_format.parse
        policy = redrawing(self._sampler(decoding), lambda reply: parse(reply, tools_of(env)), avoiding.allows)
        with GroupRunner(partial(self.wrap, avoiding, way=way), group_size=tries, max_envs=1) as runner:
            (group,) = runner.collect(policy, [task_id or seed], seed=seed)
        descriptor = self._descriptor(env, group)
        (labelled,) = with_strategies([group], descriptor)
        solutions = most_different_first(labelled.episodes, descriptor)
        return [replace(without_wrappers(episode), strategy=episode.strategy) for episode in solutions]

    def _descriptor(self, env: gymnasium.Env, group: Group) -> Descriptor | None:
        """Find the run's descriptor. Give None if that is another environment's, or code that is not to be run."""
        own = own_descriptors(env)
        name = self.config.descriptor
        with suppress(InputError):
            if self._untrusted_folder:
                require_trust(self._untrusted_folder, {"descriptor": name})
            name, found = find_descriptors({name: own[name]} if name in own else {}, lambda: [group], name)
            return found[name]
        return None

    def wrap(self, env: gymnasium.Env, *, way: int | None = None) -> gymnasium.Env:
        """Put the run's wrappers around a bare environment, so that it gives the prompts that the policy knows."""
        if way is not None and not self.config.ways:
            raise InputError("this agent has no ways to ask for; train one with --ways.")
        return wrap(env, self.config, self.policy.renderer, way=way)

    def make_env(self, env_id: str | None = None, /, **arguments: Any) -> gymnasium.Env:
        """Make the bare environment of the run's evaluation with these arguments changed, or another one by its id."""
        if not (env_id or self.config.env):
            raise InputError("the run's environment was made in Python; register it, and give its id as --env.")
        if env_id not in (None, self.config.env):
            return make_by_id(str(env_id), arguments)
        config = with_arguments(self.config, arguments)
        kwargs = eval_kwargs_of(config)
        require_given(kwargs, "--env-kwargs")
        if self._untrusted_folder:
            stored = {name: value for name, value in kwargs.items() if name not in arguments}
            require_trust(self._untrusted_folder, {"env": "" if env_id else config.env, "env_kwargs": stored})
        return make_by_id(config.env, kwargs)


def load_agent(source: str, config: TrainConfig | None = None, **changes: Any) -> Agent:
    """Load a run folder, a checkpoint or a Hugging Face model, to play as in the run's evaluation or in `config`'s."""
    name, training = run_folder.locate_model(source)
    untrusted_folder = None
    if not config:
        if not training:
            raise InputError(f"{source} is no run folder, no checkpoint in one and no export, so it has no prompt.")
        # A run that was given `make_env` did not use its settings for an environment.
        unused = {"env": "", "env_kwargs": {}} if training.get("made_env_in_python") else {}
        config = TrainConfig.from_stored(training | unused)
        if is_withheld(config.reply_format):
            raise InputError(
                f"{source} cannot name its reply format, {config.reply_format}. In its settings, put the "
                "module:Class of a ReplyFormat that takes no arguments."
            )
        if not changes.get("trust_remote_code"):
            untrusted_folder = run_folder.folder_of(source)
            require_trust(untrusted_folder, {"reply_format": config.reply_format})
    changes |= {"lora_rank": 0, "lora_alpha": None, "lora_targets": (), "gradient_checkpointing": False}
    config = replace(config, model=name, **changes)
    with memory_advice("loading the model"):
        model, tokenizer = load_model(name, config)
        policy = make_policy(model.to(choose_device(config)), tokenizer, config)
    return Agent(policy.decoded_with(eval_decoding(config)), config, untrusted_folder)


def eval_decoding(config: TrainConfig) -> Decoding:
    return Decoding(config.eval_temperature, config.eval_presence_penalty, config.eval_repetition_penalty)


def load_model(name: str, config: TrainConfig) -> tuple[Any, PreTrainedTokenizerBase]:
    lora = {name: getattr(config, name) for name in ("lora_rank", "lora_alpha", "lora_targets")}
    seed = derive_seed("weights", config.seed)
    bf16 = uses_bf16(config)
    return load_pretrained(name, bf16=bf16, seed=seed, trust_remote_code=config.trust_remote_code, **lora)


def make_policy(model: Any, tokenizer: PreTrainedTokenizerBase, config: TrainConfig) -> LanguagePolicy:
    """Make a constrained or a free-text policy of a model, as the settings say."""
    if config.gradient_checkpointing:
        checkpoint_layers(model)
    packed = PackedModel(
        model,
        token_budget=config.token_budget,
        bf16=uses_bf16(config),
        conversations=config.context == "messages",
    )
    listed = model.generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    stop_tokens = tuple(token for token in dict.fromkeys(ends) if token is not None)
    embeddings = len(model.get_input_embeddings().weight)
    renderer = Renderer(tokenizer, config, stop_tokens, _prompt_limit(config, packed.context), embeddings)
    if config.replies == "constrained":
        return ConstrainedPolicy(packed, renderer)
    return FreeTextPolicy(packed, renderer, config)


def _prompt_limit(config: TrainConfig, context: int | None) -> int | None:
    if context is None:
        return config.max_prompt_tokens
    reply = config.max_reply_tokens if config.replies == "free" else min(_ROOM_FOR_A_COMMAND, context // 8)
    if reply >= context:
        raise InputError(f"the model holds {context} tokens, which leaves none for a prompt; lower max_reply_tokens.")
    return min(config.max_prompt_tokens or context, context - reply)


class Avoiding(gymnasium.Wrapper):
    """The caller's environment. It is left open, and never gets a command that contains one of the texts to `avoid`.

    Such commands are not listed as admissible, and giving one all the same loses the episode.
    """

    def __init__(self, env: gymnasium.Env, avoid: str | Sequence[str]) -> None:
        super().__init__(env)
        texts = [avoid] if isinstance(avoid, str) else list(avoid)
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise InputError(f"avoid must be a text or a list of texts, none of them empty; got {avoid!r}.")
        self._texts = [text.casefold() for text in texts]

    def allows(self, command: Any) -> bool:
        return not any(text in said.casefold() for said in _readings(command) for text in self._texts)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        observation, self._info = self.env.reset(seed=seed, options=options)
        return observation, self._filtered(self._info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        # A program gets all the calls of a reply with the first.
        if not all(map(self.allows, [action, *(action.reply.commands if isinstance(action, Command) else ())])):
            return "", 0.0, False, True, self._info | {"is_success": False, "action_valid": False, TRANSCRIPT: None}
        observation, reward, terminated, truncated, self._info = self.env.step(action)
        return observation, reward, terminated, truncated, self._filtered(self._info)

    def close(self) -> None:
        pass

    def _filtered(self, info: Info) -> Info:
        # Where none is left, the list stays whole, and the next step loses.
        allowed = tuple(filter(self.allows, listed_actions(info)))
        return info | {"admissible_actions": allowed} if allowed else info


def _readings(command: Any) -> Iterator[str]:
    """Yield a command's text and, where that is JSON, each name and value in it as the environment would get it."""
    waiting = [command]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif isinstance(value, list):
            waiting += value
        else:
            yield str(value)
            if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
                with suppress(ValueError, RecursionError):
                    waiting.append(json.loads(value))


def redrawing(policy: Policy, parse: Callable[[str], Parsed], allows: Callable[[str], bool]) -> Policy:
    """Sample a reply again while it gives a command that is not allowed, up to a bound."""

    def is_allowed(reply: Reply) -> bool:
        return all(map(allows, parse(reply.text).commands))

    def reply_to(turn: Turn) -> Reply:
        (first,) = policy([turn])
        if is_allowed(first):
            return first
        others = policy([replace(turn, rng=rng) for rng in turn.rng.spawn(MAX_REDRAWS)])
        return next(filter(is_allowed, others), first)

    return lambda turns: list(map(reply_to, turns))


def most_different_first(episodes: Sequence[Episode], descriptor: Descriptor | None) -> list[Episode]:
    """Keep the shortest episode of each strategy, in farthest-point order.

    The first is the farthest from all others, and each next one the farthest from those before it. Routes are compared
    by the descriptor, or without one by how well their commands align.
    """
    by_strategy: dict[str | None, Episode] = {}
    for episode in sorted((episode for episode in episodes if episode.strategy), key=lambda one: len(one.steps)):
        by_strategy.setdefault(episode.strategy, episode)
    solutions = list(by_strategy.values())
    if len(solutions) < 3:
        return solutions
    if descriptor:
        points = describe_all("of the run", descriptor, map(erase_loops, solutions))
        distances = cdist(points, points)
    else:
        routes = list(map(route_of, solutions))
        distances = np.array([[1 - SequenceMatcher(None, a, b, False).ratio() for b in routes] for a in routes])
    order = [int(distances.sum(axis=1).argmax())]
    while len(order) < len(solutions):
        left = (index for index in range(len(solutions)) if index not in order)
        order.append(max(left, key=lambda index: distances[index, order].min()))
    return [solutions[index] for index in order]
