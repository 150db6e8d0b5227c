"""Finds a scan's T and B, and checks that its tensors agree on them."""

from collections.abc import Sequence

from torch import Tensor

from fusedrnn.ops.scan.flags import is_integer
from fusedrnn.ops.scan.nests import Form


def of(
    states: Sequence[Tensor], state_form: Form, inputs: Sequence[Tensor], input_form: Form, length: int | None
) -> tuple[int, int | None]:
    """T and B. B is None if the call has no batch: each state is 0-d, or one is and no input has rows."""
    tensors = *states, *inputs

    def described(index: int) -> str:
        names = *state_form.names("the state"), *input_form.names("the inputs")
        return f"{names[index]} is {list(tensors[index].shape)}"

    if length is not None and (not is_integer(length) or length < 0):
        raise ValueError(f"length must be a number of steps, got {length!r}")
    if not tensors or (not inputs and length is None):
        raise ValueError("scan needs an input tensor, or else a state tensor and length=T")
    for tensor in tensors:
        if tensor.device != tensors[0].device:
            devices = f"{tensors[0].device} and {tensor.device}"
            raise RuntimeError(f"the state and the inputs must be on one device, got {devices}")
    for k, x in enumerate(inputs, len(states)):
        if not x.dim():
            raise ValueError(f"an input needs an axis for time, but {described(k)}")
        if x.shape[0] != (inputs[0].shape[0] if length is None else length):
            first = described(len(states)) if length is None else f"length is {length}"
            raise ValueError(f"the inputs must have the same T, but {first} and {described(k)}")
    T = inputs[0].shape[0] if length is None else length

    rows = {k: x.shape[1:2] for k, x in enumerate(inputs, len(states)) if x.dim() > 1}
    scalars = [x.dim() == 0 for x in states]
    if (any(scalars) and (all(scalars) or not rows)) or not (states or rows):
        return T, None
    rows |= {k: x.shape[:1] for k, x in enumerate(states)}
    (leader, batch), *others = rows.items()
    for k, each in others:
        if each != batch:
            raise ValueError(
                "a state must be [B, ...] and an input [T, B, ...] or [T], with the same B, but "
                f"{described(leader)} and {described(k)}"
            )
    return T, batch[0]
