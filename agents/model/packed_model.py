"""Runs a Hugging Face causal model on packed rows."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

from tjpo_gym.agents.model import attention
from tjpo_gym.agents.model.activations import keep_fewer_activations
from tjpo_gym.agents.model.devices import without_cudnn_attention
from tjpo_gym.agents.model.linear import speed_up
from tjpo_gym.agents.model.packing import Packer, Query, Row, Tokens, common_length, uncached_width, width_of
from tjpo_gym.agents.model.prefix_cache import AfterPrefix, PrefixCache, stacked
from tjpo_gym.errors import InputError

# Tested to follow a 4D mask and position ids. Others may not (ALiBi, recurrent layers), so they get a row a branch.
TREE_MODELS = frozenset(
    {"cohere", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2", "gpt_neox", "gpt_oss", "granite", "granitemoe"}
    | {"llama", "mistral", "mixtral", "olmo", "olmo2", "olmo3", "olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"}
    | {"qwen3_moe", "smollm3", "stablelm", "starcoder2"}
)
# Their state takes in padding whatever the mask says, so only prompts of one length are batched.
_UNPADDED_MODELS = ("recurrent_gemma", "rwkv", "xlstm")
_TREE_ATTENTION = ("eager", "sdpa", attention.NAME)
# The arithmetic that takes about as long as the fixed cost of a pass.
_CPU_PASS_FLOPS = 2e10
_GPU_PASS_FLOPS = 5e12
# Attention in blocks skips most of a wide row, so one wide row is better than several padded ones.
_BLOCK_SPEEDUP = 4
# An estimate of where a token is computed about as fast as it is found in another prompt.
_WEIGHTS_WORTH_JOINING = 2_000_000

Place = tuple[int, int]  # A row of a pass, and a column.


class PackedModel:
    """Runs a model on packed sequences, in its precision. `tokens_run` counts its work, padding included."""

    def __init__(
        self, model: PreTrainedModel, *, token_budget: int = 4096, bf16: bool = False, conversations: bool = False
    ) -> None:
        self.model = model.eval()  # Also while it learns: dropout would score another distribution than was sampled.
        self.config = model.config.get_text_config()
        limits = (getattr(self.config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        self.context: int | None = next(filter(None, limits), None)
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        self.tokens_run = 0
        self.conversations = conversations  # In a conversation, each prompt extends the last.
        weights = model.num_parameters(exclude_embeddings=True)
        self.prefill_budget = token_budget * self.config.num_hidden_layers
        arguments = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
        self.takes_padding = "attention_mask" in arguments and self.config.model_type not in _UNPADDED_MODELS
        self.takes_positions = "position_ids" in arguments
        # Under sharding, it gives the most passes that any process has.
        self.max_passes: Callable[[int], int] | None = None
        is_cpu = next(model.parameters()).is_cpu
        if model.device.type in ("cpu", "cuda"):
            speed_up(model)
            if self.config.model_type in TREE_MODELS:
                keep_fewer_activations(model)
                if self.config._attn_implementation == "sdpa" and weights >= _WEIGHTS_WORTH_JOINING:
                    self.config._attn_implementation = attention.NAME
        # By its name, because sharding swaps `model` for a copy.
        self._last_layer = _name_of_last_layer(model) if self.config.model_type in TREE_MODELS else None
        attention_width = weights / (2 * self.config.num_hidden_layers * self.config.hidden_size)
        pass_cost = (_CPU_PASS_FLOPS if is_cpu else _GPU_PASS_FLOPS) / (2 * weights)
        in_blocks = is_cpu and self.config._attn_implementation == attention.NAME
        # By the argument `shared_prefix` of our attention, which StableLM's layers do not hand on.
        self.reads_a_prefix_once = in_blocks and self.config.model_type != "stablelm"
        self._packer = Packer(
            token_budget=token_budget,
            attention_width=attention_width * (_BLOCK_SPEEDUP if in_blocks else 1),
            pass_cost=pass_cost,
            row_cost=pass_cost if in_blocks else 0.0,
            join_prompts=conversations or weights >= _WEIGHTS_WORTH_JOINING,
        )

    def supports_trees(self, longest: int) -> bool:
        return (
            self.config.model_type in TREE_MODELS
            and self.config._attn_implementation in _TREE_ATTENTION
            and longest <= (self.longest_tree or longest)
        )

    @property
    def longest_tree(self) -> int | None:
        """The limit, if any: our mask overrides a sliding window, and one long row makes LongRoPE rescale all rows."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        limit = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
        return min(filter(None, [getattr(self.config, "sliding_window", None), limit]), default=None)

    def require_room(self, tokens: int) -> None:
        if tokens > (self.context or tokens):
            raise InputError(
                f"a prompt and its reply take {tokens} tokens and the model holds {self.context}; "
                "lower max_prompt_tokens, or shorten the longest command."
            )

    def micro_batches(self, queries: Sequence[Query], prefix: PrefixCache | None = None) -> Iterator[list[Row]]:
        """Pack the queries, and yield the rows of each forward pass. A `prefix` is fitted to them, for `forward`."""
        longest = _longest(queries)
        self.require_room(longest)
        if not self.supports_trees(longest):
            return self._in_lockstep(self._packer.as_chains(queries))
        if not (prefix and queries and self._packer.join_prompts):
            return self._in_lockstep(self._packer.as_trees(queries))
        common = _common_prefix(queries)
        if prefix.shared_states is not None:
            prefix.shared = common[: common_length(prefix.shared, common)]
        elif common:
            prefix.share(common, self.forward([Row([Query(common, [()])])], [(0, 0)], keep_cache=True)[1][common])
        return self._packer.as_trees(queries, prefix.longest_prefix, partial(self._room, prefix))

    def repeats_a_prefix(self, queries: Sequence[Query]) -> bool:
        """Say whether the rows would repeat their common prefix at more than the cost of a pass of its own."""
        if self.max_passes or not (queries and self._packer.join_prompts and self.supports_trees(_longest(queries))):
            return False
        rows = sum(map(len, self._packer.as_trees(queries)))
        return (rows - 1) * len(_common_prefix(queries)) > self._packer.pass_cost

    def forward(
        self,
        rows: Sequence[Row],
        places: Sequence[Place],
        prefix: PrefixCache | None = None,
        *,
        keep_cache: bool = False,
    ) -> tuple[torch.Tensor, dict[Tokens, torch.Tensor]]:
        """Run the rows, but for their cached starts, which `prefix` has.

        Return the logits after each place, as (places, vocabulary), and with `keep_cache` each prompt's KV cache,
        which may leave out the shared prefix.
        """
        device = self.model.device
        starts = [len(row.cached) for row in rows]
        width = uncached_width(rows)
        past = max(starts)
        left_out = self._held_once(prefix, rows) if prefix and past else 0

        def padded(lists: Sequence[list[int]], filler: int, length: int = width) -> torch.Tensor:
            # On the right, where no real token of a causal model can see it.
            array = np.array([values + [filler] * (length - len(values)) for values in lists], dtype=np.int64)
            return torch.from_numpy(array).to(device)

        inputs: dict[str, Any] = {"input_ids": padded([row.tokens[len(row.cached) :] for row in rows], 0)}
        if past or not all(row.is_chain for row in rows):
            # Keys and queries are numbered by their columns in the row. A cached key is seen by every query.
            cached = torch.tensor(starts, device=device)[:, None, None]
            keys = cached + torch.arange(width, device=device)
            queries = keys.mT
            ends = padded([row.ends[len(row.cached) :] for row in rows], past + width)[:, None]
            is_cached = (torch.arange(past, device=device) < cached).expand(-1, width, -1)
            visible = torch.cat([is_cached, (keys <= queries) & (queries < ends)], dim=2)
            inputs["attention_mask"] = self.additive_mask(visible)
            inputs["position_ids"] = padded([row.positions[len(row.cached) :] for row in rows], 0)
        if prefix and past:
            inputs["cache"] = prefix.states_of([row.cached for row in rows], left_out, keep=keep_cache)
            inputs |= {"shared_prefix": prefix.shared_part(0, left_out)} if left_out else {}
        elif keep_cache:  # Not the model's own kind of cache, which might crop a wide row to a sliding window.
            inputs["cache"] = Cache(layer_class_to_replicate=AfterPrefix)
        wanted = torch.tensor([[(row, column - starts[row]) for row, column in places]], device=device)
        with self.logits_at((wanted[..., 0], wanted[..., 1])):
            logits = self(**inputs, use_cache="cache" in inputs).logits.squeeze(0)  # `[0]` would copy the gradient.
        if not keep_cache:
            return logits, {}
        block = stacked(inputs["cache"], self.dtype)
        states = {}
        for index, (row, start) in enumerate(zip(rows, starts, strict=True)):
            for prompt, branches in row.queries:
                path = row.paths[prompt, branches[0]][left_out : len(prompt)]
                columns = [(at if at < start else at + past - start) - left_out for at in path]
                states[prompt] = block[:, :, index][..., columns, :]
        return logits, states

    @contextmanager
    def logits_at(self, index: tuple[Any, Any]) -> Iterator[None]:
        """Compute only these rows and columns in the output head, and if possible from the last attention onwards.

        `logits_to_keep` cannot pick other columns in each row, and calling the head ourselves would skip what some
        models do after it, such as capping or scaling.
        """

        def pick(_: Any, arguments: Any) -> Any:
            return arguments[0][index], *arguments[1:]

        if self._last_layer is None:
            with self.model.get_output_embeddings().register_forward_pre_hook(pick):
                yield
            return
        # The layer's residual stream has only those places, but its attention reads all.
        layer: Any = self.model.get_submodule(self._last_layer)
        whole: list[Any] = []
        with (
            layer.register_forward_pre_hook(lambda _, arguments: whole.append(arguments[0])),
            layer.register_forward_pre_hook(pick),
            layer.input_layernorm.register_forward_pre_hook(lambda *_: whole.pop()),
            layer.self_attn.o_proj.register_forward_pre_hook(pick),
        ):
            yield

    def __call__(self, **inputs: Any) -> Any:
        self.tokens_run += inputs["input_ids"].numel()
        is_ours = "attention_mask" in inputs and inputs["attention_mask"].ndim == 4
        if is_ours and self.config._attn_implementation == attention.NAME:
            heads = self.config.num_attention_heads
            key_heads = getattr(self.config, "num_key_value_heads", heads)
            inputs["blocks"] = attention.blocks_of(inputs["attention_mask"], heads, key_heads)
        if getattr(self.config, "output_router_logits", False):  # Their loss goes unused, and fails on a 4D mask.
            inputs["output_router_logits"] = False
        with self.autocast(), without_cudnn_attention():
            return self.model(**inputs)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def additive_mask(self, visible: torch.Tensor) -> torch.Tensor:
        """Turn (rows, queries, keys) booleans into a 4D mask. Eager attention would add booleans as 0 and 1."""
        zeros = torch.zeros(visible.shape, dtype=self.dtype, device=visible.device)
        return zeros.masked_fill_(~visible, torch.finfo(self.dtype).min)[:, None]

    def _held_once(self, prefix: PrefixCache, rows: Sequence[Row]) -> int:
        """Count the shared prefix's columns, if these rows are short turns of conversations, which read one copy."""
        are_short_turns = prefix.capacity and uncached_width(rows) <= attention.SHORT_ROW
        return len(prefix.shared) if self.reads_a_prefix_once and are_short_turns else 0

    def _room(self, prefix: PrefixCache, rows: Sequence[Row]) -> float:
        """A prefix that is held once takes no room in a row's keys, but still does in its attention scores."""
        width = width_of(rows)
        held_once = self._held_once(prefix, rows)
        return max(width - held_once, width * uncached_width(rows) / attention.SHORT_ROW) if held_once else width

    def _in_lockstep(self, batches: Iterator[list[Row]]) -> Iterator[list[Row]]:
        """Add idle passes under sharding, where each pass gathers weights and sums gradients over all processes."""
        if not self.max_passes:
            yield from batches
            return
        own = list(batches)
        idle = self.max_passes(len(own)) - len(own)
        yield from own
        for _ in range(idle):
            logits = self.forward([Row([Query((0, 0), [()])])], [(0, 1)])[0]
            if logits.requires_grad:
                (0 * logits.sum()).backward()


def _name_of_last_layer(model: Any) -> str | None:
    """Find the last layer, if it has attention and then an MLP, and is not run again by gradient checkpointing."""
    names = [name for name, layer in model.named_modules() if hasattr(getattr(layer, "self_attn", None), "o_proj")]
    if len(names) != model.config.get_text_config().num_hidden_layers:
        return None
    last = model.get_submodule(names[-1])
    has_norms = all(getattr(last, name, None) for name in ("input_layernorm", "post_attention_layernorm"))
    return names[-1] if has_norms and "forward" not in vars(last) else None


def _longest(queries: Sequence[Query]) -> int:
    return max((len(prompt) + len(branch) for prompt, branches in queries for branch in branches), default=0)


def _common_prefix(queries: Sequence[Query]) -> Tokens:
    starts = [query.prompt[:-1] for query in queries]  # A prompt's last token must be run, for its logits.
    return min(starts)[: common_length(min(starts), max(starts))]
