"""Gives a run a sampler for its present weights: our own, or an engine to which the weights are first sent."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import torch

from tjpo_gym.agents.model.pretrained import save_pretrained
from tjpo_gym.agents.optim.data_parallel import DataParallel
from tjpo_gym.agents.policy.base import LanguagePolicy
from tjpo_gym.agents.policy.free_text import FreeTextPolicy, FreeTextReply
from tjpo_gym.agents.sampling.engine import Decoding, Engine, Request
from tjpo_gym.agents.sampling.vllm_engine import VllmEngine
from tjpo_gym.records import Policy
from tjpo_gym.store.disk import atomically, remove

_PROBE = "Tell a story."
_PROBE_TOKENS = 16


class Samplers:
    """An engine reads the weights from `folder`, which is deleted when this context ends."""

    def __init__(self, policy: LanguagePolicy, parallel: DataParallel, engine: Engine | None, folder: Path) -> None:
        self._policy = policy
        self._parallel = parallel
        self._engine = engine
        self._folder = folder
        self.has_engine = bool(engine)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if isinstance(self._engine, VllmEngine):
            self._engine.close()
        if self._parallel.rank == 0:
            remove(self._folder)

    @contextmanager
    def sampler(self, decoding: Decoding) -> Iterator[Policy]:
        """Yield a policy for `GroupRunner`. Only an engine's still serves once the weights have changed."""
        policy = self._policy.decoded_with(decoding)
        if self._engine and isinstance(policy, FreeTextPolicy):
            self._send(self._engine)
            yield policy.sampler(self._engine)
        else:
            with self._parallel.unsharded(policy.packed):
                yield policy.streaming_sampler()

    @torch.no_grad()
    def measure_gap(self, engine: Engine) -> float:
        """Have the engine write a few tokens, and return how far their log-probabilities are from ours, on average."""
        self._send(engine)
        prompt = self._policy.renderer.encode_text(_PROBE)
        (result,) = engine.complete([Request(prompt, 0, Decoding(), _PROBE_TOKENS)])
        tokens, logprobs = result.result() if isinstance(result, Future) else result
        with self._parallel.in_lockstep():
            (scores,) = self._policy.decoded_with(Decoding()).score([FreeTextReply(prompt, tokens)])
        return (scores.logprobs.cpu() - torch.tensor(logprobs)).abs().mean().item()

    def _send(self, engine: Engine) -> None:
        self._parallel.barrier()  # No process is still sampling.
        model = self._parallel.for_saving(self._policy.model)
        if self._parallel.rank == 0:
            with atomically(self._folder, durable=False) as unfinished:
                save_pretrained(model, None, unfinished, engine.dtype if isinstance(engine, VllmEngine) else None)
        self._parallel.barrier()
        engine.update_weights(self._folder)
        self._parallel.barrier()
