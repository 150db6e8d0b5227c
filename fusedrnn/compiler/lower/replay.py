"""Runs a record's calls on real tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn.compiler.capture.calls import Call
from fusedrnn.compiler.capture.signatures import Signature, tensors_in

Tensors = dict[int, Tensor]  # by their numbers in the record


def run_call(
    call: Call, tensors: Tensors, run: Callable[[Signature, Sequence[Tensor]], Any] = Signature.run
) -> None:
    """Add the call's results to `tensors`."""
    arguments = [tensors[number] for number in call.inputs]
    if call.grad_enabled or not (torch.is_grad_enabled() or torch.compiler.is_exporting()):
        results = tensors_in(run(call.signature, arguments))
    else:
        with torch.no_grad():
            results = tensors_in(run(call.signature, arguments))
        # A view that is made under no_grad passes no gradient, but claims to require one.
        results = [x if k in call.inputs else x.detach() for k, x in zip(call.outputs, results, strict=True)]
    tensors.update(zip(call.outputs, results, strict=True))
