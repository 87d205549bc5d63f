"""Counts what one iteration of alfworld-llm at 1.5B costs on a GPU. It needs no GPU, but ALFWorld's games.

A small model plays the real games at random, which gives the sampler's passes. The real trainer then updates
Qwen2.5-1.5B's shape on tensors without data, whose every kernel is counted. The last line is JSON.
"""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch
import tyro
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from transformers import Qwen2Config, Qwen2ForCausalLM

from replay import Ours, RandomPlay
from throughput import SHAPES, load
from tjpo_gym.agents import TrainConfig
from tjpo_gym.agents.model.packed_model import PackedModel
from tjpo_gym.agents.model.pretrained import checkpoint_layers
from tjpo_gym.agents.model.reference import Reference
from tjpo_gym.agents.optim.optimizer import make_adam
from tjpo_gym.agents.policy.free_text import FreeTextPolicy
from tjpo_gym.agents.sampling.kv_cache import SharedKVCache
from tjpo_gym.agents.trainer import update_policy

_FEW_ROWS = 8
_FREE = ("empty", "new_empty", "_unsafe_view", "detach", "lift_fresh", "device", "promote_types")
_LOOKUPS = ("embedding", "index", "index_select", "gather")  # They read only what they give.


@dataclass(frozen=True)
class Options:
    groups: int = 16
    """The recipe's number, unless the count is to be quick."""
    groups_updated: int = 2
    """The update is counted for so many, and scaled up."""


class Kernels(TorchDispatchMode):
    """Adds up the products' FLOPs, and the bytes that all kernels but those and attention read and write."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if name == "_local_scalar_dense":  # So the sampler's log-probabilities count as close to the trainer's.
            return 0.0
        result = function(*args, **kwargs or {})
        if function.overloadpacket in flop_registry:
            self.flops += ("mm" in name) * flop_registry[function.overloadpacket](*args, **kwargs or {}, out_val=result)
        elif not (function.is_view or name.startswith(_FREE)):
            read = result if name in _LOOKUPS else args[1:] if name.startswith(("copy_", "new_", "zeros_")) else args
            self.bytes[name] += sum(_bytes_of(one) for one in tree_leaves([read, result]) if torch.is_tensor(one))
        return result


def _bytes_of(tensor: torch.Tensor) -> int:
    return tensor.element_size() * min(tensor.numel(), tensor.untyped_storage().size() // tensor.element_size())


@contextmanager
def imaginary_gpu() -> Iterator[None]:
    """Make tensors without data, which deny being on a CPU. They get the fused kernels that an H100 has."""

    def attention(query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> Any:
        parts = [part.bfloat16() for part in (query, key, value)]
        if attn_mask is None:
            return torch.ops.aten._scaled_dot_product_flash_attention(*parts)[0]
        mask = attn_mask.expand(-1, query.shape[1], -1, -1)
        return torch.ops.aten._scaled_dot_product_efficient_attention(*parts, mask, True)[0]

    aten = torch.library.Library("aten", "IMPL")
    aten.impl("_fused_rms_norm", lambda *_: None, "CPU")  # Without a kernel, torch would take the norm apart.
    with ExitStack() as stack:
        stack.enter_context(patch.object(FakeTensor, "is_cpu", False))
        for module in ("torch.nn.functional", "tjpo_gym.agents.model.attention"):
            stack.enter_context(patch(f"{module}.scaled_dot_product_attention", attention))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


def count_sampling(side: Ours) -> tuple[list[Any], dict[str, float]]:
    rows, prefills = [], []
    decode, forward = SharedKVCache.decode, side.policy.packed.forward

    def decoding(cache: SharedKVCache, replies: Any, drafts: Any) -> Any:
        rows.append(len(replies))
        return decode(cache, replies, drafts)

    def prefilling(packed_rows: Any, *args: Any, **kwargs: Any) -> Any:
        prefills.append(sum(len(row.tokens) - len(row.cached) for row in packed_rows))
        return forward(packed_rows, *args, **kwargs)

    with patch.object(SharedKVCache, "decode", decoding), patch.object(side.policy.packed, "forward", prefilling):
        groups = side.runner.collect(side.sampler(), range(side.config.groups))
    counts = {"decoding_passes": len(rows), "with_few_rows": sum(count <= _FEW_ROWS for count in rows) / len(rows)}
    return groups, counts | {"prefill_passes": len(prefills), "prefill_tokens": sum(prefills)}


def count_update(side: Ours, groups: list[Any], scale: float) -> dict[str, float]:
    config, steps = side.config, side.steps_of(groups)
    learned = []
    with imaginary_gpu():
        model = Qwen2ForCausalLM(Qwen2Config(**SHAPES["random-qwen"]))
        if config.gradient_checkpointing:
            checkpoint_layers(model)
        model.get_input_embeddings().register_forward_pre_hook(
            lambda _, inputs: learned.append(inputs[0].numel() * torch.is_grad_enabled())
        )
        packed = PackedModel(model, token_budget=config.token_budget, bf16=True)
        state = FreeTextPolicy(packed, side.policy.renderer, config), Reference(model), make_adam(model, 0.0)
        with Kernels() as kernels:
            update_policy(*state, steps, 0, config, side.parallel)
    for name, count in kernels.bytes.most_common(8):
        print(f"  {name:28}{scale * count / 1e12:6.1f} TB")
    scored = sum(sample.reply.num_scored_tokens for sample, _ in steps)
    head = model.lm_head.weight.numel()
    one_pass = 2 * (sum(learned) * (model.num_parameters() - head) + scored * head)
    return {
        "update_tokens": scale * sum(learned),
        "forward_passes_a_token": kernels.flops / one_pass,
        "product_pflop": scale * kernels.flops / 1e15,
        "elementwise_tb": scale * kernels.bytes.total() / 1e12,
    }


def main(options: Options) -> None:
    config = TrainConfig(preset="alfworld-llm", model="random-small", device="cpu", groups=options.groups)
    side = RandomPlay(*load(config), replace(config, gradient_checkpointing=False))
    side.config = replace(side.config, gradient_checkpointing=config.gradient_checkpointing)
    groups, counts = count_sampling(side)
    counts |= count_update(side, groups[: options.groups_updated], options.groups / options.groups_updated)
    print(json.dumps({name: round(count, 2) for name, count in counts.items()}))


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
