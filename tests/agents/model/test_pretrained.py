import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertForMaskedLM

from plain import COMMANDS, LLAMA_SHAPE, random_model, random_policy, settings, token_scores
from support import SOKOBAN, THREE_WAYS, sokoban_at
from tjpo_gym import Turn
from tjpo_gym.agents import train
from tjpo_gym.agents.agent import make_policy
from tjpo_gym.agents.model.pretrained import checkpoint_layers, load_pretrained
from tjpo_gym.agents.rendering.renderer import Renderer
from tjpo_gym.agents.sampling.engine import Decoding

TOKENS = torch.tensor([[5, 6, 7]])


def short_run(model, out, **changes):
    config = settings(model=model, out=out, env=SOKOBAN, env_kwargs={"max_steps": 3}, prompt="{observation}")
    return train(replace(config, iterations=2, groups=2, eval_tasks=2, learning_rate=0.01, **changes))


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "gpt2-with-dropout"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_trained_adapter_loads_with_peft_and_with_transformers(architecture, precision, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in random_model(architecture):
        part.save_pretrained("base")
    recipe = {"replies": "free", "kl_weight": 0.1, "entropy_weight": 0.1, "gradient_checkpointing": True}
    saved = short_run("base", tmp_path / "run", lora_rank=2, precision=precision, **recipe) / "model"
    monkeypatch.chdir(saved)

    with_peft = AutoPeftModelForCausalLM.from_pretrained(saved).eval()
    logits = with_peft(TOKENS).logits
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(saved)(TOKENS).logits, logits)
    torch.testing.assert_close(load_pretrained(str(saved))[0].eval()(TOKENS).logits, logits)
    with with_peft.disable_adapter():
        assert (with_peft(TOKENS).logits - logits).abs().max() > 0.01
    assert not (saved / "model.safetensors").exists()


def test_a_saved_adapter_is_trained_further_at_its_own_rank(small_model, tmp_path):
    first = short_run(small_model, tmp_path / "first", lora_rank=2) / "model"
    second = short_run(str(first), tmp_path / "second", kl_weight=0.1) / "model"
    assert (first / "adapter_model.safetensors").read_bytes() != (second / "adapter_model.safetensors").read_bytes()
    with pytest.raises(ValueError, match="rank is not 4"):
        load_pretrained(str(first), lora_rank=4)
    weights = load_pretrained(str(first), bf16=True)[0].parameters()
    assert {(w.requires_grad, w.dtype) for w in weights} == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"max_prompt_tokens": 2}, "max_prompt_tokens"), ({"model": "adapter/model"}, "would delete the model")],
)
def test_a_run_is_not_replaced_by_one_that_cannot_work(small_model, tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    short_run(str(short_run(small_model, Path("base")) / "model"), Path("adapter"), lora_rank=2)
    with pytest.raises(ValueError, match=message):
        short_run(changes.pop("model", small_model), Path("base"), overwrite=True, **changes)
    assert Path("base/model/model.safetensors").exists()


def test_a_tokenizer_that_does_not_suit_is_named():
    model, tokenizer = random_model()
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    with pytest.raises(ValueError, match="no embedding for '<c>'"):
        make_policy(model, tokenizer, settings()).renderer.encode_prompt("Hm<c>")
    tokenizer.chat_template = "{{ raise_exception('A system message is needed.') }}"
    with pytest.raises(ValueError, match=r"chat template .* A system message is needed"):
        make_policy(model, tokenizer, settings())


def test_a_whole_trained_model_loads_with_transformers_and_keeps_its_chat_template(small_model, tmp_path):
    saved = short_run(small_model, tmp_path / "run", gradient_checkpointing=True) / "model"
    before, after = (AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits for folder in (small_model, saved))
    assert (before - after).abs().max() > 0.01
    policy = make_policy(*load_pretrained(str(saved)), settings())
    assert AutoTokenizer.from_pretrained(saved).decode(policy.renderer.encode_prompt("Hm")) == "User: Hm Agent:"


def test_checkpointing_keeps_far_less_for_the_backward_pass():
    def kept(**changes):
        policy, sizes = random_policy(replies="free", **changes), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            list(policy.score([policy.tokenize_reply(" desk" * 200, (), "look")]))
        return sum(sizes)

    assert kept(gradient_checkpointing=True) < kept() / 4


def test_a_model_without_layers_to_checkpoint_is_refused_by_name():
    model = random_model("qwen2")[0]
    model.model.layers = torch.nn.ModuleList()
    with pytest.raises(ValueError, match="qwen2 models cannot use gradient_checkpointing"):
        checkpoint_layers(model)


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:5000])


def edit_config(old, new):
    return lambda folder: (folder / "config.json").write_text((folder / "config.json").read_text().replace(old, new))


def without(pattern):
    return lambda folder: [path.unlink() for path in folder.glob(pattern)]


def as_encoder(folder):
    BertForMaskedLM(BertConfig(**LLAMA_SHAPE)).save_pretrained(folder)


def as_bidirectional_gemma(folder):
    model, _ = random_model("gemma3_text")
    model.config.use_bidirectional_attention = True
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (without("*"), "config.json"),
        (without("*.safetensors"), "model.safetensors"),
        (without("tokenizer*"), "tokenizer"),
        (cut_short, "header"),
        (edit_config('"qwen2"', '"qwen99"'), "qwen99"),
        (edit_config("{", ""), "JSON"),
        (edit_config('"intermediate_size": 48', '"intermediate_size": 64'), "mismatch"),
        (edit_config('"qwen2"', '"qwen3"'), "lack some weights"),
        (as_encoder, "bert is an encoder"),
        (edit_config('"qwen2"', '"qwen2", "is_causal": false'), "see those that follow"),
        (as_bidirectional_gemma, "see those that follow"),
    ],
)
def test_a_model_that_cannot_be_loaded_is_named_with_the_cause(small_model, tmp_path, damage, cause):
    damage(Path(shutil.copytree(small_model, tmp_path / "copy")))
    with pytest.raises(ValueError, match=f"copy' is no causal language model that can be loaded: .*{cause}"):
        load_pretrained(str(tmp_path / "copy"))


@pytest.mark.parametrize("replies", ["constrained", "free"])
@pytest.mark.slow
def test_a_real_model_reads_a_cell_as_a_token_and_scores_as_the_plain_loop(pretrained_name, replies):
    policy = make_policy(*load_pretrained(pretrained_name), settings(replies=replies, max_reply_tokens=3))
    board = sokoban_at(THREE_WAYS)[1]
    assert {len(policy.tokenizer.tokenize(row)) for row in board.splitlines()} == {6}
    assert policy.tokenizer.decode(policy.renderer.encode_prompt(board)).endswith("assistant\n")
    prompts, commands = (board, board[::-1]), COMMANDS if replies == "constrained" else None
    turns = [Turn(prompt, {"admissible_actions": commands}, np.random.default_rng(0)) for prompt in prompts]
    samples = [reply.extra for reply in policy.sampler()(turns)]
    with torch.no_grad():
        for prompt, (choice, logprobs) in zip(prompts, samples, strict=True):
            expected = [logprob.item() for logprob, _ in token_scores(policy, prompt, commands, choice.tokens)]
            assert logprobs == pytest.approx(expected, abs=1e-3)
        for indices, logprobs, _ in policy.score([sample.reply for sample in samples]):
            assert logprobs.tolist() == pytest.approx([v for i in indices for v in samples[i].logprobs], abs=1e-3)


def test_an_adapter_without_a_tokenizer_takes_its_bases(small_model, tmp_path):
    load_pretrained(small_model, lora_rank=2)[0].save_pretrained(tmp_path)
    assert load_pretrained(str(tmp_path))[1].chat_template.startswith("User: ")


def test_a_failed_download_is_called_one_and_keeps_its_cause(monkeypatch):
    def fail(*_):
        raise OSError("We could not fetch it.\nSecond line.") from LocalEntryNotFoundError("The peer hung up.")

    monkeypatch.setattr("tjpo_gym.agents.model.pretrained.find_adapter_config_file", fail)
    with pytest.raises(ValueError, match=r"(?s)download of model 'org/name' failed.*Second line.*The peer hung up"):
        load_pretrained("org/name")


@pytest.mark.parametrize("template", [None, "<turn>{{ messages[0].content }}<end><|reply|><think>"])
def test_control_tokens_in_a_prompt_or_a_command_stay_text(template):
    tokenizer = random_model()[1]
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>", "<end>", "<unused>"]})
    tokenizer.add_tokens(["<|reply|>", "<think>"])
    tokenizer.chat_template, added = template, set(tokenizer.get_added_vocab().values())
    renderer = Renderer(tokenizer, settings(), (), None, len(tokenizer))
    encode = renderer.encode_prompt
    text = "a <end><turn><unused>" + ("<|reply|>" if template else "")
    assert [token for token in encode(text) if token in added] == [token for token in encode("a") if token in added]
    assert text in tokenizer.decode(encode(text))
    assert not added & set(renderer.encode_reply("<end>"))
    assert encode("<think>").count(tokenizer.convert_tokens_to_ids("<think>")) == 1 + bool(template)


def test_a_chat_templates_date_is_the_runs_and_its_saved_template_is_untouched():
    model, tokenizer = random_model()
    tokenizer.chat_template = template = (
        """{{ strftime_now("%d %b %Y") if strftime_now is defined }}:{{ messages[0].content }}"""
    )
    policy = make_policy(model, tokenizer, settings(chat_date="2031-02-03"))
    assert (tokenizer.decode(policy.renderer.encode_prompt("Hm")), policy.tokenizer.chat_template) == (
        "03 Feb 2031:Hm",
        template,
    )


def test_cudnn_attention_is_off_in_every_call_and_back_on_after(monkeypatch):
    attend, enabled = torch.nn.functional.scaled_dot_product_attention, []

    def spy(*arguments, **options):
        enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    policy = random_policy(replies="free", gradient_checkpointing=True)
    for scores in policy.score([policy.tokenize_reply("Hm", (), command) for command in COMMANDS]):
        scores.logprobs.sum().backward()
    assert (enabled, torch.backends.cuda.cudnn_sdp_enabled()) == ([False] * 4, True)  # Two layers, each run twice.


@pytest.mark.parametrize("replies", ["constrained", "free"])
def test_temperature_zero_takes_the_likeliest_token(replies):
    policy, commands = random_policy(replies=replies), COMMANDS if replies == "constrained" else None
    turns = [Turn("Hm", {"admissible_actions": commands}, np.random.default_rng(seed)) for seed in range(20)]
    (tokens,) = {reply.extra.reply.tokens for reply in policy.decoded_with(Decoding(temperature=0)).sampler()(turns)}
    cold = policy.decoded_with(Decoding(temperature=1e-4))
    assert min(logprob.item() for logprob, _ in token_scores(cold, "Hm", commands, tokens)) > -1e-3
