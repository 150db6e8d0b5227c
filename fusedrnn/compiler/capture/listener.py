"""The `TorchFunctionMode` under which a step runs for real, where the recorder cannot give its history."""

import re
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from fusedrnn import torch_compat
from fusedrnn.compiler.capture.history import Event, History
from fusedrnn.compiler.capture.recorder import LIKE_ARGUMENT, needs_no_values
from fusedrnn.compiler.capture.signatures import Signature, mapped, template_of, tensors_in

_DRAWS = re.compile("rand|dropout|normal_?$|uniform|bernoulli|multinomial")


class Listener(TorchFunctionMode):
    """Adds each call to a history, and lets it run as it would."""

    def __init__(self, history: History) -> None:
        super().__init__()
        self.history = history

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments, varying = (args, kwargs or {}), self.history.varying
        if needs_no_values(function, args):
            return function(*args, **arguments[1])
        # An array's `==` gives no bool.
        plain = mapped(template_of(arguments), lambda x: id(x) if isinstance(x, np.ndarray) else x)
        signature, tensors = Signature(function, plain, []), tensors_in(arguments)
        with torch_compat.without_torch_function():
            versions = [*map(torch_compat.version_of, tensors)]
        result, is_constant = function(*args, **arguments[1]), False
        with torch_compat.without_torch_function():
            later = map(torch_compat.version_of, tensors)
            signature.mutated = [k for k, version in enumerate(later) if version != versions[k]]
        if varying is not None:
            read = (x for k, x in enumerate(tensors) if k != LIKE_ARGUMENT.get(function))
            is_constant = varying.isdisjoint(map(id, read)) and not _DRAWS.search(signature.name)
            varying.update(() if is_constant else map(id, tensors_in(result)))
        self.history.events.append(Event(signature, tensors, result, torch.is_grad_enabled(), is_constant))
        return result
