"""SGD, Adam, AdamW and Adagrad: torch's arguments and state names, turned into an `UpdateRule`."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedrnn.optim.base import LimitedOptimizer, StateNames
from fusedrnn.optim.groups import Group
from fusedrnn.records.optimizer import UpdateRule

# With eps=0, the step would be 0 / 0 for an element that has never had a gradient, and in an idle SIMD lane.
_SMALLEST_EPS = torch.finfo(torch.float32).tiny


def _settings(arguments: dict[str, Any]) -> Group:
    """Turn a constructor's `locals()` into the defaults of its parameter groups."""
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}


class SGD(LimitedOptimizer):
    """`torch.optim.SGD` with max-change, for dense and sparse gradients.

    Each component's step is scaled down to a norm of at most `max_change`, and then the whole
    step to `global_max_change`. With either set, a step that is not finite is skipped. A sparse
    gradient moves only the rows that it touches, so their momentum and decay are lazy.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_change: float | None = None,
        global_max_change: float | None = None,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")

    def _rule(self, group: Group) -> UpdateRule:
        return UpdateRule(
            lr=float(group["lr"]),
            sign=-1.0 if group["maximize"] else 1.0,
            weight_decay=float(group["weight_decay"]),
            momentum=float(group["momentum"]),
            dampening=float(group["dampening"]),
            nesterov=bool(group["nesterov"] and group["momentum"]),
        )

    def _state_names(self, group: Group) -> StateNames:
        return ("momentum_buffer",) if group["momentum"] else ()


class Adam(LimitedOptimizer):
    """`torch.optim.Adam` with max-change, for dense and sparse gradients. The limits are as in `SGD`.

    A sparse gradient moves only the rows that it touches. Steps are counted for the whole table.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_change: float | None = None,
        global_max_change: float | None = None,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers, at least 0 and below 1, got {group['betas']!r}")

    def _rule(self, group: Group) -> UpdateRule:
        decay = float(group["weight_decay"])
        # As in torch, an AdamW stays decoupled even after loading the state of an Adam.
        decoupled = isinstance(self, AdamW) or group["decoupled_weight_decay"]
        return UpdateRule(
            lr=float(group["lr"]),
            sign=-1.0 if group["maximize"] else 1.0,
            weight_decay=0.0 if decoupled else decay,
            decoupled_decay=decay if decoupled else 0.0,
            momentum=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=max(float(group["eps"]), _SMALLEST_EPS),
        )

    def _state_names(self, group: Group) -> StateNames:
        if group["amsgrad"]:
            return "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
        return "exp_avg", "exp_avg_sq"


class AdamW(Adam):
    """`torch.optim.AdamW`, as `Adam`. The decay is part of the step, so the limits bound it too."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_change: float | None = None,
        global_max_change: float | None = None,
    ) -> None:
        super().__init__(params, decoupled_weight_decay=True, **_settings(locals()))


class Adagrad(LimitedOptimizer):
    """`torch.optim.Adagrad` with max-change, for dense and sparse gradients. The limits are as in `SGD`.

    A sparse gradient moves only the rows that it touches, so their weight decay is lazy.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_change: float | None = None,
        global_max_change: float | None = None,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def add_param_group(self, param_group: Group) -> None:
        """As in torch's Adagrad, the state exists before the first step."""
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        for param in group["params"]:
            if param.requires_grad:
                self._complete_state(param, group, self._state_names(group))

    def _rule(self, group: Group) -> UpdateRule:
        return UpdateRule(
            lr=float(group["lr"]),
            sign=-1.0 if group["maximize"] else 1.0,
            weight_decay=float(group["weight_decay"]),
            beta2=1.0,
            eps=max(float(group["eps"]), _SMALLEST_EPS),
            lr_decay=float(group["lr_decay"]),
        )

    def _state_names(self, group: Group) -> StateNames:
        return None, "sum"

    def share_memory(self) -> None:
        """Move the sums of squares to shared memory, for several processes that train one model."""
        for state in self.state.values():
            state["sum"].share_memory_()
