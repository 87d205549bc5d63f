"""Loads and saves a Hugging Face model, and fits it into less memory where the settings ask for that."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors import SafetensorError
from torch.utils.checkpoint import checkpoint
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GradientCheckpointingLayer,
    PreTrainedTokenizerBase,
)
from transformers.utils import find_adapter_config_file, has_file, logging

from tjpo_gym.agents.model.devices import is_out_of_memory, without_cudnn_attention
from tjpo_gym.errors import InputError, warn

_HUB_ERRORS = (HfHubHTTPError, LocalEntryNotFoundError)
_LOADING_ERRORS = (OSError, ValueError, RuntimeError, ImportError, SafetensorError, UnpicklingError)


def load_pretrained(
    name: str,
    *,
    lora_rank: int = 0,
    lora_alpha: float | None = None,
    lora_targets: Sequence[str] = (),
    bf16: bool = False,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> tuple[Any, PreTrainedTokenizerBase]:
    """Load a model and its tokenizer, with a new adapter if `lora_rank` asks. A saved adapter is trained further."""
    # An adapter records where its base came from, and must find it from any working folder.
    source = str(Path(name).resolve()) if Path(name).is_dir() else name
    try:
        if not Path(name).is_dir() and (Path(name).exists() or name.count("/") > 1 or name.startswith(("/", "."))):
            raise ValueError("there is no folder of that name.")
        is_adapter = find_adapter_config_file(source) is not None
        # A small update is lost in a bf16 weight, so only those that LoRA freezes are kept in it.
        dtype = torch.bfloat16 if bf16 and (lora_rank or is_adapter) else torch.float32
        options = {"dtype": dtype, "trust_remote_code": trust_remote_code}
        if is_adapter:
            model = _load_adapter(source, lora_rank, options)
        else:
            model = _load_whole(source, options, own_class=bool(lora_rank))
        if is_adapter and not has_file(source, "tokenizer_config.json"):  # peft saves none.
            source = model.active_peft_config.base_model_name_or_path
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        if not tokenizer.encode("a", add_special_tokens=False):
            raise ValueError("its tokenizer files are missing.")
    except Exception as error:
        causes = list(_chain_of(error))
        if any(
            type(one).__module__.startswith(("httpx", "httpcore")) or isinstance(one, _HUB_ERRORS) for one in causes
        ):
            whole = " Caused by: ".join(dict.fromkeys(f"{type(one).__name__}: {one}" for one in causes))
            raise InputError(f"the download of model {name!r} failed. {whole}") from error
        if is_out_of_memory(error) or not isinstance(error, _LOADING_ERRORS):
            raise
        cause = " ".join(str(error).split())
        hint = f" The model of a run is in {Path(name, 'model')}." if Path(name, "model").is_dir() else ""
        if "trust_remote_code" in cause:
            hint = " If you trust its code, pass --trust-remote-code."
        raise InputError(f"model {name!r} is no causal language model that can be loaded: {cause}{hint}") from error
    if lora_rank and not is_adapter:
        model = _with_new_adapter(model, lora_rank, lora_alpha or 2 * lora_rank, lora_targets, seed)
    # Loaded weights are views of their file, and their alignment there would decide how products are rounded.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.clone()
    return model, tokenizer


def save_pretrained(
    model: Any, tokenizer: PreTrainedTokenizerBase | None, folder: Path, dtype: torch.dtype | None = None
) -> None:
    """Save a model, or its adapter alone. With a `dtype`, the trained weights are rounded to it."""
    weights = model.state_dict(keep_vars=True) if dtype else {}
    rounded = cache(lambda weight: weight.detach().to(dtype) if weight.requires_grad else weight)  # Tied stays tied.
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # Or each checkpoint would draw one.
    try:
        with as_os_error():
            model.save_pretrained(folder, state_dict={name: rounded(one) for name, one in weights.items()} or None)
            if tokenizer:
                tokenizer.save_pretrained(folder)
    finally:
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def as_os_error() -> Iterator[None]:
    """Raise OSError for a full disk, which safetensors and tokenizers report with exceptions of their own."""
    try:
        yield
    except Exception as error:
        if "os error" not in str(error):
            raise
        raise OSError(str(error)) from error


def checkpoint_layers(model: Any) -> None:
    """Turn gradient checkpointing on. The model's own switch needs training mode, which also turns dropout on."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"{model.config.model_type} models cannot use gradient_checkpointing; switch it off.")
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The layer is run again in the backward pass, outside the context of the model's call.
    return checkpoint(without_cudnn_attention()(partial(forward, **kwargs)), *args, use_reentrant=False)


def _chain_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _load_whole(source: str, options: dict[str, Any], *, own_class: bool) -> Any:
    """Load the text model of a checkpoint, or with `own_class` any vision tower too, so that an adapter's names fit."""
    config = own_class and AutoConfig.from_pretrained(source, trust_remote_code=options["trust_remote_code"])
    auto = AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModelForCausalLM
    loaded: Any = auto.from_pretrained(source, output_loading_info=True, **options)
    model, report = loaded
    if _is_encoder(model.config.get_text_config()):
        raise ValueError(f"{model.config.model_type} is an encoder, whose tokens see those that follow them.")
    if report["missing_keys"]:
        raise ValueError(f"its files lack some weights, such as {min(report['missing_keys'])}.")
    return model


def _is_encoder(config: Any) -> bool:
    """Recognize BERT's kind, and a decoder that is set to look both ways, as in PaliGemma and in embedding models."""
    return (
        (not getattr(config, "is_decoder", True) and hasattr(config, "type_vocab_size"))
        or getattr(config, "is_causal", None) is False
        or getattr(config, "use_bidirectional_attention", None) in (True, "all")
    )


def _load_adapter(source: str, lora_rank: int, options: dict[str, Any]) -> Any:
    from peft import PeftConfig, PeftModel, load_peft_weights  # Slow to import, and most runs do without.

    adapter = PeftConfig.from_pretrained(source)
    if getattr(adapter, "megatron_config", None) and not options["trust_remote_code"]:
        raise ValueError("its adapter names a module to import, which needs trust_remote_code.")
    if lora_rank and lora_rank != getattr(adapter, "r", None):
        raise ValueError(f"it is an adapter whose rank is not {lora_rank}; set lora_rank to 0 to train it further.")
    own_class = any(".language_model." in name for name in load_peft_weights(source, "cpu"))
    base = _load_whole(str(adapter.base_model_name_or_path), options, own_class=own_class)
    return PeftModel.from_pretrained(base, source, is_trainable=True)


def _with_new_adapter(model: Any, rank: int, alpha: Any, targets: Sequence[str], seed: int) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import Conv1D

    layers = [f".{name}" for name, _ in model.named_modules()]
    # A mixture's experts are no layers, but a stack of matrices in one parameter.
    experts = {
        name.rpartition(".")[2] for name, one in model.named_parameters() if one.ndim == 3 and ".experts." in name
    }
    if unknown := [one for one in targets if one not in experts and not any(at.endswith(f".{one}") for at in layers)]:
        linear = {
            name.rpartition(".")[2] for name, one in model.named_modules() if isinstance(one, torch.nn.Linear | Conv1D)
        }
        raise InputError(
            f"lora_targets has {unknown[0]!r}, and the model's layers are {', '.join(sorted(linear | experts))}."
        )
    adapter = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=[target for target in targets if target not in experts] if targets else "all-linear",
        target_parameters=[f"experts.{target}" for target in targets if target in experts] or None,
        exclude_modules=r"(?!.*language_model\.).*" if any(".language_model." in at for at in layers) else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            adapted = get_peft_model(model, adapter)
        except ValueError as error:
            raise InputError(f"{model.config.model_type} models cannot use lora_rank: {error}") from error
    if experts and not targets and not any(".experts." in name and "lora_" in name for name in adapted.state_dict()):
        warn(
            "LoRA leaves out this model's experts, which hold most of its weights. "
            f"To adapt them, name {' '.join(sorted(experts))} in --lora-targets, beside the layers that you want."
        )
    return adapted
