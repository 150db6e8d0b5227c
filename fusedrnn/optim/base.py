"""What the optimizers share: components, limits, their counts, and the checks on parameters."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.optim.optimizer import ParamsT

from fusedrnn import torch_compat
from fusedrnn.cpu.runtime.memory import on_huge_pages
from fusedrnn.ops.limits import check_limit
from fusedrnn.ops.optimizer_step import step, touched_rows
from fusedrnn.optim import checkpoints
from fusedrnn.optim.groups import Group, ModelGroup, check_agreement, components_of, parameter_name
from fusedrnn.records.optimizer import GLOBAL_LIMITED, LIMITED, SKIPPED, Limits, Update, UpdateRule
from fusedrnn.reference.optimizer_step import widest_float

_Loss = TypeVar("_Loss")
StateNames = tuple[str | None, ...]

_UNSUPPORTED = {
    "foreach": "every step is already a multi-tensor one",
    "fused": "every step is already fused",
    "capturable": "a step cannot be captured in a CUDA graph",
    "differentiable": "autograd cannot see into a step",
}
# The keys of a parameter group that PyTorch's optimizers do not have.
_OUR_KEYS = ("max_change", "global_max_change", "component", "chunks", "names")
_RECENT_STEPS = 100  # how many steps `step_norms` looks back on


class MaxChangeStats(NamedTuple):
    steps: int  # calls of `step`, the skipped ones included
    skipped: int  # steps that held a NaN or an infinity
    global_limited: int  # steps that `global_max_change` scaled down
    limited: dict[str, int]  # for each component, the steps that `max_change` scaled down


class StepNorms(NamedTuple):
    """A quantile of the norms that recent steps had before any limit. None where there has been no step."""

    components: dict[str, float | None]
    whole: float | None


class LimitedOptimizer(torch.optim.Optimizer):
    """An optimizer with max-change. A subclass gives its update rule, and the names of its state tensors."""

    _zero: Any = None  # the ZeroRedundancyOptimizer that made this one, to step one worker's parameters
    _model_names: list[str] = []  # `ModelGroup.model_names`, which would go with the groups at a load

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self._zero = torch_compat.zero_optimizer_in_stack()
        self._steps = 0
        # This is `Limits.counts`. It moves to the parameters' device.
        self._counts = torch.zeros(LIMITED, dtype=torch.int64)
        self._norms: deque[Tensor] = deque(maxlen=_RECENT_STEPS)  # each step's `Limits.norms`
        self._check_settings(defaults)
        super().__init__(params, defaults)

    def _rule(self, group: Group) -> UpdateRule:
        raise NotImplementedError

    def _state_names(self, group: Group) -> StateNames:
        """The keys in `state` of an `Update`'s average, square and peak, with None for one that it lacks."""
        raise NotImplementedError

    def _check_settings(self, group: Group) -> None:
        for name, reason in _UNSUPPORTED.items():
            if group.get(name):
                raise ValueError(f"fusedrnn.optim does not support {name}={group[name]!r}: {reason}")
        for name in ("lr", "weight_decay", "momentum", "eps", "lr_decay", "initial_accumulator_value"):
            if not group.get(name, 0) >= 0:
                raise ValueError(f"{name} must not be negative or NaN, got {group[name]!r}")
        check_limit("max_change", group["max_change"])
        check_limit("global_max_change", group["global_max_change"])

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, which may also have `max_change`, `component` and `chunks`."""
        super().add_param_group(param_group)
        try:
            self._check_last_group()
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        if isinstance(param_group, ModelGroup):
            self._model_names = param_group.model_names

    def _check_last_group(self) -> None:
        group = self.param_groups[-1]
        component, chunks = group.get("component"), group.get("chunks", 1)
        if not isinstance(component, str | None):
            raise TypeError(f"component must be a name, got {component!r}")
        names = [parameter_name(group, len(self.param_groups) - 1, i) for i in range(len(group["params"]))]
        try:
            self._check_settings(group)
            if type(chunks) is not int or chunks < 1:
                raise ValueError(f"chunks must be a positive integer, got {chunks!r}")
        except ValueError as error:
            raise ValueError(f"{error}, in the group of {component or ', '.join(names[:3])}") from None
        if len(set(group["params"])) < len(names):
            raise ValueError(f"a parameter appears twice in the group of {component or names[0]}")
        for name, param in zip(names, group["params"], strict=True):
            if param.requires_grad and (problem := _problem(param, chunks)):
                raise ValueError(f"parameter {name}{f' of {component}' if component else ''} {problem}")
        check_agreement(self.param_groups)

    def _whole_groups(self) -> list[Group]:
        """The groups with every worker's parameters, so that all workers number the components alike."""
        if self._zero is None:
            return self.param_groups
        pairs = zip(self.param_groups, self._zero.param_groups, strict=True)
        return [own | {"params": whole["params"]} for own, whole in pairs]

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...

    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Take one step. Returns what `closure`, which recomputes the loss and gradients, returned."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        self._step()
        return loss

    @torch_compat.disable_dynamo  # the step is fused already, and each new rate would compile a new graph
    def _step(self) -> None:
        """A step sweeps the caches, so this code runs cold. The usual path calls few ops."""
        overall = _bound("global_max_change", self.param_groups[0]["global_max_change"])
        check_agreement(self.param_groups)  # at every step, since a schedule may have changed a limit
        updates: list[Update] = []
        bounds: list[float] = []  # for each component
        firsts: dict[str, int] = {}  # for each name of a component, its first place in `bounds`
        owned = self._zero and {param for group in self.param_groups for param in group["params"]}
        for group_index, group in enumerate(self._whole_groups()):
            rule, chunks = self._rule(group), group.get("chunks", 1)
            # The groups of one name are one component for each chunk. In any other group, each parameter is.
            named = group.get("component") is not None
            first = firsts.setdefault(group["component"], len(bounds)) if named else len(bounds)
            if first == len(bounds):
                num_components = chunks if named else chunks * len(group["params"])
                bounds += [_bound("max_change", group["max_change"])] * num_components
            names = self._state_names(group)
            for index, param in enumerate(group["params"]):
                if (grad := param.grad) is None or (self._zero and param not in owned):
                    continue
                try:
                    tensors = self._tensors(param, grad, group, chunks, names)
                except (IndexError, ValueError) as error:
                    name = parameter_name(group, group_index, index)
                    raise type(error)(f"cannot update {name}: {error}") from None
                component = first if named else first + index * chunks
                updates.append(Update(rule, component, chunks, *tensors))
        if updates or self._zero:  # a worker with nothing to step must still join the sum of the norms
            limits = None
            if any(group["max_change"] or group["global_max_change"] for group in self.param_groups):
                with torch.inference_mode(False):  # the counts must be usable outside it
                    first_param = updates[0].param if updates else self._zero.param_groups[0]["params"][0]
                    self._counts = self._padded_counts(len(bounds)).to(first_param.device)
                norms = self._counts.new_empty(len(bounds), dtype=widest_float(first_param.device))
                limits = Limits(bounds, overall, self._counts, norms, self._zero and self._zero.process_group)
            step(updates, limits)
            if limits:
                self._norms.append(limits.norms)
        self._steps += 1

    def _tensors(
        self, param: Tensor, grad: Tensor, group: Group, chunks: int, names: StateNames
    ) -> list[Any]:
        """The fields of an `Update` from `param` on, with any missing state created.

        The kernels use bare addresses, so every tensor is checked at every step.
        """
        if problem := _problem(param, chunks):
            raise ValueError(f"it {problem}")
        shape, dtype, device = param.shape, param.dtype, param.device
        if not ((dense := grad.layout is torch.strided) or grad.is_sparse and grad.sparse_dim()):
            raise ValueError(f"it has a {grad.layout} gradient, where a dense one or COO rows are needed")
        if grad.shape != shape or grad.device != device:
            raise ValueError(f"it is {_describe(param)}, but its gradient is {_describe(grad)}")
        rows, grad = (None, grad) if dense else touched_rows(grad.detach())
        tensors = [param, grad if grad.dtype is dtype else grad.to(dtype), rows]
        if not names:
            return tensors
        state = self.state[param]
        if not _fits(state.get("step"), (), torch.float32, device):
            self._complete_state(param, group, names)
        tensors.append(state["step"])
        for name in names:
            if name is not None and not _fits(state.get(name), shape, dtype, device):
                self._complete_state(param, group, names)
            tensors.append(None if name is None else state[name])
        return tensors

    @torch.inference_mode(False)  # the tensors made here must be usable outside inference mode
    @torch.no_grad()
    def _complete_state(self, param: Tensor, group: Group, names: StateNames) -> None:
        """Create what a parameter's state lacks and convert what torch's optimizer left, or else raise."""
        state = self.state[param]
        # torch's SGD keeps no count: there a momentum buffer shows that a step has been taken.
        steps = state.get("step", state.get("momentum_buffer") is not None)
        state["step"] = torch.as_tensor(steps, dtype=torch.float32, device=param.device)
        if state["step"].dim():
            raise ValueError(f"its step must be a scalar, got {_describe(state['step'])}")
        initial = float(group.get("initial_accumulator_value", 0))  # only Adagrad has this setting
        for name in filter(None, names):
            if (value := state.get(name)) is None:
                value = state[name] = on_huge_pages(torch.empty_like(param)).fill_(initial)
            elif value.is_sparse:  # torch's SGD keeps sparse momentum for a sparse gradient
                value = state[name] = value.to_dense()
            if not _fits(value, param.shape, param.dtype, param.device):
                raise ValueError(f"it is {_describe(param)}, but its {name} is {_describe(value)}")

    def _padded_counts(self, num_components: int) -> Tensor:
        missing = LIMITED + num_components - len(self._counts)
        return torch.nn.functional.pad(self._counts, (0, missing)) if missing else self._counts

    def max_change_stats(self) -> MaxChangeStats:
        """How often the limits have acted. On a GPU this waits for the steps so far."""
        names = [component.name for component in components_of(self._whole_groups())]
        counts = self._padded_counts(len(names)).tolist()
        limited = dict(zip(names, counts[LIMITED:], strict=True))
        return MaxChangeStats(self._steps, counts[SKIPPED], counts[GLOBAL_LIMITED], limited)

    def step_norms(self, quantile: float = 0.5) -> StepNorms:
        """How large the last 100 steps were before the limits, from which to choose those.

        Steps are measured only while some limit is set, which may be `math.inf`. Skipped steps do not count,
        and nor do those that left a component where it was. On a GPU this waits for the steps so far.
        """
        if not 0 <= quantile <= 1:
            raise ValueError(f"quantile must be from 0 to 1, got {quantile!r}")
        names = [component.name for component in components_of(self._whole_groups())]
        # The row of zeros gives a column to each component that was added after these steps.
        rows = [torch.zeros(len(names), dtype=torch.float64, device="cpu")]
        norms = pad_sequence(rows + [row.cpu().double() for row in self._norms], batch_first=True)
        norms = torch.column_stack([norms, norms.norm(dim=1)])
        counted = (norms > 0) & norms[:, -1:].isfinite()
        values = norms.where(counted, math.nan).nanquantile(quantile, dim=0).tolist()
        *each, whole = [None if math.isnan(value) else value for value in values]
        return StepNorms(dict(zip(names, each, strict=True)), whole)

    def state_dict(self) -> dict[str, Any]:
        """torch's dictionary, and the counts behind `max_change_stats` as plain numbers."""
        return super().state_dict() | {"max_change": {"steps": self._steps, "counts": self._counts.tolist()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state, or that of torch's optimizer of this name, which leaves the limits as they are.

        A checkpoint with other groups loads too, if it is certain which parameter each state belongs to.
        """

        def match(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            nonlocal state_dict
            state_dict = checkpoints.matched(saved, self.param_groups, self._model_names)
            return state_dict

        before = self.param_groups
        with self.register_load_state_dict_pre_hook(match):  # so that the user's own hooks act first
            super().load_state_dict(state_dict)
        for group, old in zip(self.param_groups, before, strict=True):
            if "max_change" not in group:
                group.update({key: old[key] for key in _OUR_KEYS if key in old})
            for key, value in self.defaults.items():
                group.setdefault(key, value)
        saved = state_dict.get("max_change", {"steps": 0, "counts": [0] * LIMITED})
        self._steps, self._counts = saved["steps"], torch.tensor(saved["counts"], dtype=torch.int64)

    def __getstate__(self) -> dict[str, Any]:
        ours = {name: getattr(self, name) for name in ("_steps", "_counts", "_model_names")}
        return super().__getstate__() | ours

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` calls this too. No file holds the norms of recent steps."""
        super().__setstate__(state)
        self._norms = deque(maxlen=_RECENT_STEPS)


def _bound(name: str, limit: float | None) -> float:
    check_limit(name, limit)  # checked at every step, since a schedule may have changed it
    return math.inf if limit is None else float(limit)


def _problem(param: Tensor, chunks: int) -> str | None:
    """Why the parameter cannot be updated, as the rest of a sentence about it, or None if it can be."""
    if param.dtype not in (torch.float32, torch.float64) or param.layout is not torch.strided:
        if param.dtype in (torch.float16, torch.bfloat16):
            return f"is {param.dtype}, in which small steps round away: keep float32 weights and use autocast"
        return f"must be a dense float32 or float64 tensor, got {param.layout} {param.dtype}"
    if chunks > 1 and (param.dim() == 0 or len(param) % chunks):
        return f"has shape {tuple(param.shape)}, which chunks={chunks} does not divide along axis 0"
    return None


def _fits(value: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a value from an optimizer's state is a dense tensor of this kind."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return False
    return value.shape == shape and value.dtype is dtype and value.device == device


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
