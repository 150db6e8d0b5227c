"""What one PyTorch call does, found by trying it once on dummy tensors."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler.errors import Unsupported

Result = TypeVar("Result")

PRODUCTS = frozenset(["mm", "addmm", "bmm", "baddbmm", "mv", "addmv"])  # of ATen
RESHAPES = frozenset("view view_as reshape reshape_as flatten unflatten ravel".split())

# Each number among the arguments of these is an operand, which a kernel can read at run time. `clamp` is not
# here, because its gradient at a bound depends on whether that bound is a number or a tensor.
_ARITHMETIC = frozenset(
    "add sub __rsub__ mul div true_divide __rdiv__ lerp lt le gt ge where masked_fill leaky_relu".split()
)
_WITH_FRACTIONS = frozenset(["pow", "layer_norm", "group_norm"])  # a size, or a power such as 2, selects code
_LARGEST = torch.finfo(torch.float32).max
_MOST_SIGNATURES = 20_000  # a number that changes at every call makes a new one each time
_FILLER = 0.5  # inside the domain of nearly every function
_PLAIN = frozenset([int, bool, str, type(None)])
_TENSOR = object()  # stands for a tensor in a call's arguments or in its result


def has_gradients(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class Spec(NamedTuple):
    """All that the compiler knows of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def dummy(self) -> Tensor:
        """A tensor like this on the CPU. It holds 0.5 everywhere, or zero if its dtype is not a float."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        memory = torch.full((max(last + 1, 0),), _FILLER if has_gradients(self.dtype) else 0)
        return memory.to(self.dtype).as_strided(self.shape, self.strides)

    def outline(self) -> Hashable:
        """PyTorch treats sizes of 0 and 1 in ways of their own, and all others alike."""
        return self.dtype, *[size if size < 2 else 2 for size in self.shape]


class Output(NamedTuple):
    spec: Spec
    aliases: int | None  # the tensor argument whose memory it shares
    is_argument: bool  # the call returns that very object, as an in-place op does


@dataclass(eq=False)
class Signature:
    """A function with all its arguments but the tensors' values. Equal calls share one of these."""

    function: Callable[..., Any]
    arguments: Any  # (args, kwargs)
    inputs: list[Spec]  # one for each tensor among the arguments
    result: Any = None
    outputs: list[Output] = field(default_factory=list)  # one for each tensor in the result
    ops: set[str] = field(default_factory=set)  # the ATen ops that it runs
    mutated: list[int] = field(default_factory=list)  # the tensor arguments that it changes
    random: bool = False
    counts_ids: bool = False  # its gradient is divided by how often each id occurs in the call
    reads_values: bool = False  # a Python object or a shape that it returns depends on a tensor's values
    error: str | None = None
    family: Hashable = None  # the same for calls that differ only in their sizes and numbers
    operands: Sequence[int] = ()  # where `numbers` are among the leaves of the arguments
    example: "Signature | None" = None  # the same call without symbols, if this one has any

    @functools.cached_property
    def name(self) -> str:
        return name_of(self.function)

    @functools.cached_property
    def multiplies(self) -> bool:
        """Whether it runs one of the ops that autocast narrows."""
        return bool(self.ops & (PRODUCTS | {"convolution"}))

    @functools.cached_property
    def needs_checks(self) -> bool:
        """Whether there may be a reason not to note it."""
        return any([self.name == "__set__", self.reads_values, self.error, self.multiplies, self.mutated])

    @functools.cached_property
    def gives_one_tensor(self) -> bool:
        """Whether its result is one tensor, which is none of its arguments."""
        return self.result is _TENSOR and not self.outputs[0].is_argument

    @functools.cached_property
    def numbers(self) -> list[Any]:
        """The arguments that the graph takes as an input, so that changing one compiles nothing."""
        return [leaves(self.arguments)[place] for place in self.operands]

    @functools.cached_property
    def outline(self) -> Hashable:
        return self.family, self.operands, *self.selecting(), *[output[1:] for output in self.outputs]

    def selecting(self) -> list[Any]:
        """The arguments that select the code. A draw runs in PyTorch, and a result shows its own shape."""
        if self.random or self.name in RESHAPES or self.name in ("expand", "broadcast_to"):
            return []
        return [x for place, x in enumerate(leaves(self.arguments)) if place not in self.operands]

    def run(self, tensors: Sequence[Tensor]) -> Any:
        args, kwargs = filled(self.arguments, iter(tensors))
        return self.function(*args, **kwargs)


def name_of(function: Any) -> str:
    """A function's name. An attribute's getter is named after the attribute."""
    name = getattr(function, "__name__", type(function).__name__)
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """`value`, with everything inside its tuples, lists, dicts and slices converted."""
    if isinstance(value, tuple | list):
        items = [mapped(item, convert) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {key: mapped(item, convert) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), convert))
    return convert(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(value, lambda leaf: found.append(leaf) or leaf)  # type: ignore[func-returns-value]
    return found


def integers_in(value: Any) -> list[Any]:
    return [x for x in leaves(value) if isinstance(x, Integral | torch.SymInt)]


def tensors_in(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [x for x in leaves(value) if isinstance(x, Tensor)]


def filled(template: Any, tensors: Iterator[Tensor]) -> Any:
    if template is _TENSOR:
        return next(tensors)
    if type(template) is tuple and template.count(_TENSOR) == len(template):  # as `chunk` returns
        return tuple(itertools.islice(tensors, len(template)))
    return mapped(template, lambda leaf: next(tensors) if leaf is _TENSOR else leaf)


def template_of(value: Any) -> Any:
    return mapped(value, lambda leaf: _TENSOR if isinstance(leaf, Tensor) else leaf)


def isolated(work: Callable[[], Result]) -> Result:
    """Run `work` on a new thread, where the caller's grad mode, autocast, tracers and hooks do not apply."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


_signatures: dict[Hashable, Signature] = {}
_families: dict[Hashable, Signature] = {}  # the first of each


def signature_of(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], spec_of: Callable[[Tensor], Spec]
) -> tuple[Signature, list[Tensor]]:
    """The call's signature, and its tensor arguments in order."""
    tensors: list[Tensor] = []
    key = [function, *kwargs]
    _describe((*args, *kwargs.values()) if kwargs else args, spec_of, key, tensors)
    try:
        signature = _signatures.get(frozen := tuple(key))
    except TypeError as error:
        raise Unsupported(f"{name_of(function)} has an argument of an {error}") from None
    if signature is None:
        if len(_signatures) >= _MOST_SIGNATURES:
            _signatures.clear()
            _families.clear()
        signature = Signature(function, template_of((args, kwargs)), [x for x in key if type(x) is Spec])
        signature.family = tuple(map(_outline_of, key))
        if not _try_like(_families.get(signature.family), signature):
            isolated(functools.partial(_try_on_dummies, signature))
            _families[signature.family] = signature
        signature.operands = _operands_of(signature)
        signature = _signatures.setdefault(frozen, signature)  # another thread may have been first
    return signature, tensors


def _outline_of(item: Any) -> Hashable:
    if isinstance(item, Real) and item not in (-1, 0, 1):
        return "negative" if item < 0 else "positive"
    return item.outline() if type(item) is Spec else item


def _operands_of(signature: Signature) -> tuple[int, ...]:
    """Lowering knows these by their values, so they must differ. Work with 0 or 1 is simplified away."""
    name = signature.name if signature.name.startswith("__") else signature.name.removesuffix("_")
    if name not in _ARITHMETIC and name not in _WITH_FRACTIONS:
        return ()
    dtypes = {spec.dtype for spec in (*signature.inputs, *(x.spec for x in signature.outputs))} - {torch.bool}
    if not (dtypes and all(dtype.is_floating_point for dtype in dtypes)):
        return ()
    given = {place: float(x) for place, x in enumerate(leaves(signature.arguments)) if isinstance(x, Real)}
    return tuple(
        place
        for place, x in given.items()
        if (x not in (0, 1) or str(x) == "-0.0") and abs(x) <= _LARGEST and [*given.values()].count(x) == 1
        if name in _ARITHMETIC or x % 0.5
    )


def _describe(values: Any, spec_of: Callable[[Tensor], Spec], key: list[Any], tensors: list[Tensor]) -> None:
    """Extend `key` with the values. Their types go in too, because 1, 1.0 and True are equal."""
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            key.append(spec_of(value))
        elif type(value) in _PLAIN:
            key += type(value), value
        elif isinstance(value, (float, np.floating)):  # -0.0 equals 0.0, and NaN does not equal itself
            key += type(value), value if value and value == value else repr(value)
        elif isinstance(value, (tuple, list)):
            key += type(value), len(value)
            _describe(value, spec_of, key, tensors)
        elif isinstance(value, slice):
            key.append(slice)
            _describe((value.start, value.stop, value.step), spec_of, key, tensors)
        else:
            key += type(value), value


def on_cpu(signature: Signature, tensors: Sequence[Tensor]) -> Any:
    """Run a call on dummies. It is kept away from the user's device and generator."""
    args, kwargs = filled(signature.arguments, iter(tensors))
    if signature.function is Tensor.cuda:
        return args[0]
    devices = torch.device | str | int if signature.function is Tensor.to else torch.device
    args = ["cpu" if isinstance(arg, devices) and type(arg) is not bool else arg for arg in args]
    harmless = {"device": "cpu", "generator": None}
    return signature.function(*args, **{key: harmless.get(key, value) for key, value in kwargs.items()})


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Watcher(torch_compat.DispatchMode):
    """Notes in a signature what the ATen ops under its function do."""

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.signature, self.written = signature, set[int]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        self.signature.ops.add(name)
        self.written.update(map(memory_of, tensors_in(torch_compat.written_arguments(op, args, kwargs))))
        if name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only") and len(args) > 3:
            self.signature.counts_ids |= args[3]  # scale_grad_by_freq
        if name == "index":  # it is tagged as dynamic, but only a mask makes it so
            self.signature.reads_values |= any(x.dtype == torch.bool for x in tensors_in(args[1]))
        elif torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags:
            self.signature.reads_values = True
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        self.signature.random = True
        with torch.random.fork_rng(devices=[]):
            return op(*args, **kwargs)


def _try_like(relative: Signature | None, signature: Signature) -> bool:
    """A call does what another of its family does, so only its results need be found, on this very thread."""
    if relative is None or relative.error or relative.random or relative.reads_values:
        return False
    if torch.compiler.is_compiling() or not torch_compat.runs_eagerly():
        return False
    with torch_compat.without_torch_function(), torch_compat.without_autocast():
        dummies = [spec.dummy() for spec in signature.inputs]
        try:
            result = on_cpu(signature, dummies)
        except Exception:  # the full trial will say why
            return False
        signature.ops, signature.mutated = relative.ops, relative.mutated
        signature.counts_ids = relative.counts_ids
        _note_results(signature, dummies, result)
    return True


def _try_on_dummies(signature: Signature) -> None:
    dummies, watcher, result = [spec.dummy() for spec in signature.inputs], _Watcher(signature), None
    try:
        with watcher:
            result = on_cpu(signature, dummies)
    except Exception as error:  # the user's mistake, or a call that refuses the dummies' values
        signature.error = f"{signature.name} raised {type(error).__name__} when it was traced"
    for index, dummy in enumerate(dummies):
        # Batch norm changes its running statistics without declaring it.
        undeclared = has_gradients(dummy.dtype) and bool((dummy != _FILLER).any())
        if undeclared or (dummy.numel() and memory_of(dummy) in watcher.written):
            signature.mutated.append(index)
    _note_results(signature, dummies, result)


def _note_results(signature: Signature, dummies: list[Tensor], result: Any) -> None:
    for dummy, spec in zip(dummies, signature.inputs, strict=True):
        if (dummy.shape, dummy.stride()) != spec[:2]:  # a placeholder would go on showing its old shape
            signature.error = f"{signature.name} changes the shape of a tensor in place"
    signature.result = template_of(result)
    if any(leaf is not _TENSOR and leaf is not None for leaf in leaves(signature.result)):
        signature.reads_values = True
    elif signature.name == "tensor_split":  # it reads a tensor of indices without calling an op
        signature.reads_values = len(dummies) > 1
    elif signature.name == "one_hot":  # it reads its input to check it, or to count the classes
        signature.reads_values = all(x < 0 for x in leaves(signature.arguments) if type(x) is int)
    for output in tensors_in(result):
        if output.layout != torch.strided:
            signature.error = f"{signature.name} gives a sparse tensor"
            return
        shared = (k for k, x in enumerate(dummies) if x.numel() and memory_of(x) == memory_of(output))
        aliases = next(shared, None)
        spec = Spec(tuple(output.shape), output.stride(), output.dtype)
        signature.outputs.append(Output(spec, aliases, aliases is not None and output is dummies[aliases]))
