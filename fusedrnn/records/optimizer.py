"""What an optimizer hands to a back end for one step. Each back end has `step(updates, limits)`.

A *component* is a set of parameters whose step max-change limits as one. A parameter may be cut along its
first axis into equal *chunks*, such as an LSTM's four gates, and each chunk is then in its own component.
"""

from typing import Any, NamedTuple

from torch import Tensor

# Places in `Limits.counts`, for the steps that were skipped, that the global limit scaled down, and that a
# component's own limit scaled down. The count of component k is at LIMITED + k.
SKIPPED, GLOBAL_LIMITED, LIMITED = range(3)


class UpdateRule(NamedTuple):
    """A parameter group's hyperparameters, in one form for SGD, Adam and Adagrad."""

    lr: float
    sign: float  # a factor on the gradient: 1, or -1 to maximize
    weight_decay: float  # this times the parameter is added to the gradient
    decoupled_decay: float = 0.0  # this times the parameter is added to the step, as in AdamW
    momentum: float = 0.0  # also Adam's first beta
    dampening: float = 0.0
    nesterov: bool = False
    beta2: float = 0.0  # the weight of the old `square` in the new one, which is 1 for Adagrad
    eps: float = 0.0
    lr_decay: float = 0.0  # after n steps the rate is lr / (1 + n * lr_decay)
    # For the kernels' plain SGD alone: the parameter counts as zero and is not read. Then a step that is not
    # finite is taken without a limit, rather than skipped. This is how `max_change` scales gradients.
    from_zero: bool = False


class Update(NamedTuple):
    """One parameter in a step. Its state tensors decide between SGD, Adam, AMSGrad and Adagrad."""

    rule: UpdateRule
    component: int  # the index of its first chunk's component; the other chunks' follow
    chunks: int
    param: Tensor
    grad: Tensor  # shaped like `param`, or [len(rows), ...]
    rows: Tensor | None  # the sorted, distinct rows of a sparse gradient
    steps: Tensor | None = None  # a float32 scalar: the steps taken so far
    average: Tensor | None = None  # the momentum buffer, or Adam's first moment
    square: Tensor | None = None  # Adam's second moment or, with no average, Adagrad's sum of squares
    peak: Tensor | None = None  # AMSGrad's largest second moment

    def targets(self) -> list[Tensor]:
        """What a step writes: the parameter, and the state tensors that have its shape."""
        return [tensor for tensor in (self.param, self.average, self.square, self.peak) if tensor is not None]


class Limits(NamedTuple):
    """Bounds on the norm of a step. Infinity is no bound."""

    components: list[float]
    overall: float
    counts: Tensor  # int64 [LIMITED + components], added to
    norms: Tensor  # float64 [components], out: the norm of each component's step before any limit
    workers: Any = None  # a process group, each of whose workers steps a part of the parameters
