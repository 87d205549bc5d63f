import pytest
import torch

from tjpo_gym.agents.model import logprobs
from tjpo_gym.agents.model.logprobs import token_scores


@pytest.mark.parametrize("entropy", [False, True])
def test_scores_and_gradients_are_autograds_with_repeated_and_unused_rows(entropy, monkeypatch):
    monkeypatch.setattr(logprobs, "_CPU_LOGITS_AT_ONCE", 2 * 9)
    torch.manual_seed(0)
    logits, weights = torch.randn(7, 9, requires_grad=True), torch.randn(2, 5)
    rows, tokens = [6, 0, 0, 1, 0], [3, 8, 8, 2, 0]
    plain = torch.distributions.Categorical(logits=logits[rows] / 0.7)
    expected = torch.stack([plain.log_prob(torch.tensor(tokens)), plain.entropy() * entropy])
    found = torch.stack(token_scores(logits, rows, tokens, temperature=0.7, entropy=entropy))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad((one * weights).sum(), logits) for one in (found, expected)))


def test_the_gradient_of_a_token_that_is_all_but_certain_survives_bf16():
    logits = torch.tensor([[8.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    token_scores(logits, [0], [0], temperature=1, entropy=False)[0].backward()
    assert logits.grad[0].tolist() == pytest.approx([3.35e-4, -3.35e-4], rel=0.01)  # 1 / (1 + e ** 8)
