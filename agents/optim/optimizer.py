"""Applies gradients, for the warm start and for RL."""

import math

import torch

from tjpo_gym.errors import NotFiniteError

_WARMUP_SHARE = 0.05


class Optimizer:
    """Adam. Given the number of `updates`, its rate rises over the first 5% and then falls in a straight line to 0."""

    def __init__(
        self, model: torch.nn.Module, *, learning_rate: float, updates: int | None, max_grad_norm: float
    ) -> None:
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._names, self._parameters = list(trained), list(trained.values())
        self._adam = torch.optim.Adam(self._parameters, lr=learning_rate, betas=(0.9, 0.99), fused=True)
        self._peak_rate, self._updates, self._max_grad_norm = learning_rate, updates, max_grad_norm
        self._done = 0.0

    def step(self, share: float = 1.0, *, loss: float = 0.0) -> dict[str, float]:
        """Apply the gradient that has been accumulated, and clear it. It counts as `share` of a scheduled update."""
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm)
        if not (norm.isfinite() and math.isfinite(loss)):
            cure = (
                "go on with --resume, and lower the learning rate"
                if self._done
                else "this was the first update, so check the model's weights, the precision and the temperature"
            )
            raise NotFiniteError(f"the loss or its gradient is not finite, so it was not applied; {cure}.")
        rate = self._peak_rate
        if self._updates:
            rate *= min((self._done + share) / (_WARMUP_SHARE * self._updates), 1 - self._done / self._updates)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        self._adam.zero_grad()
        self._done += share
        return {"grad_norm": norm.item(), "learning_rate": rate}

    def state(self) -> dict[str, torch.Tensor]:
        moments = {
            f"adam/{self._names[index]}/{kind}": tensor
            for index, state in self._adam.state_dict()["state"].items()
            for kind, tensor in state.items()
        }
        return moments | {"updates_done": torch.tensor(self._done, dtype=torch.float64)}

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        by_name: dict[str, dict[str, torch.Tensor]] = {}
        for key, tensor in state.items():
            match key.split("/"):
                case "adam", name, kind:
                    by_name.setdefault(name, {})[kind] = tensor.clone()
        by_index = {self._names.index(name): moments for name, moments in by_name.items()}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": by_index})
        self._done = state["updates_done"].item()
