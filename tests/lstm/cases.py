"""Running an LSTM, a GRU or an RNN forward and backward, and seeded random cases over its options."""

import copy
import random

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fusedrnn
from tests.helpers.backends import device_of, running_on
from tests.helpers.compare import assert_matches

KINDS = ("LSTM", "GRU", "RNN")


def states_of(hx):
    """A state as a tuple, be it an LSTM's two tensors, a GRU's one, or None."""
    return () if hx is None else (hx,) if isinstance(hx, torch.Tensor) else tuple(hx)


def map_state(function, hx):
    return function(hx) if isinstance(hx, torch.Tensor) else tuple(map(function, hx))


def arguments_for(kind, **arguments):
    """Those of an LSTM's arguments that this kind of layer has."""
    lacking = () if kind == "LSTM" else ("proj_size", "peephole")
    return {name: value for name, value in arguments.items() if name not in lacking}


def upstream(tensor, seed):
    """A random gradient for `tensor` that every dtype holds exactly."""
    values = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
    return ((values * 16).round() / 16).to(tensor)


def results(module, input, hx=None, *, call=None, pack=None, **options):
    """The outputs and every gradient by name, with the inputs moved to the module's dtype and device."""
    like = next(module.parameters())
    leaves = {"input": input} | dict(zip(("h_0", "c_0"), states_of(hx), strict=False))
    leaves = {name: x.detach().to(like).requires_grad_() for name, x in leaves.items()}
    x = leaves["input"]
    if pack is not None:
        x = pack_padded_sequence(x, pack, module.batch_first, enforce_sorted=False)
    hx = (leaves["h_0"], leaves["c_0"]) if "c_0" in leaves else leaves.get("h_0")
    output, state = (module if call is None else call)(x, hx, **options)
    found = {"output": output.data if isinstance(output, PackedSequence) else output}
    found |= dict(zip(("h_n", "c_n"), states_of(state), strict=False))
    loss = sum((x * upstream(x, seed)).sum() for seed, x in enumerate(found.values()))
    leaves |= {name: p for name, p in module.named_parameters() if p.requires_grad}
    module.zero_grad()
    loss.backward()
    grads = {
        f"grad of {name}": torch.zeros_like(x) if x.grad is None else x.grad for name, x in leaves.items()
    }
    addresses = [grad.data_ptr() for grad in grads.values() if grad.numel()]
    assert len(set(addresses)) == len(addresses), (
        "two gradients share memory, so clipping would scale them twice"
    )
    return found | grads


def penalty_gradients(module, input):
    """The gradients of a loss on the input's gradient, which are second derivatives."""
    leaves = {"input": input.clone().requires_grad_()} | dict(module.named_parameters())
    (slope,) = torch.autograd.grad(
        module(leaves["input"])[0].square().sum(), leaves["input"], create_graph=True
    )
    return dict(zip(leaves, torch.autograd.grad(slope.square().sum(), list(leaves.values())), strict=True))


def results_on(backend, module, *args, dtype=torch.float32, **options):
    """`results` from a copy of the module on one back end, with its clip counts."""
    module = copy.deepcopy(module).to(device_of(backend), dtype)
    with running_on(backend):
        return results(module, *args, **options), module.clip_stats()


def twins(*args, dtype=torch.float32, options=None, kind="LSTM", **kwargs):
    """Our layer, and a float64 stock one with the same weights."""
    kwargs = arguments_for(kind, **kwargs)
    ours = getattr(fusedrnn, kind)(*args, **kwargs, **(options or {})).to(dtype)
    stock = getattr(nn, kind)(*args, **kwargs).double()
    stock.load_state_dict(ours.state_dict())
    return ours, stock


def random_state(module, B):
    slots = abs(module.delay) if hasattr(module, "delay") else module.num_layers * (1 + module.bidirectional)
    state = torch.randn(slots, B, module.proj_size or module.hidden_size)
    return (
        state if isinstance(module, nn.GRU | nn.RNN) else (state, torch.randn(slots, B, module.hidden_size))
    )


def with_peepholes(module):
    for name, parameter in module.named_parameters():
        if "peephole" in name:
            nn.init.normal_(parameter, std=0.5)
    return module


def assert_like_reference(backend, module, *args, dtype=torch.float32, **options):
    """Values, gradients and clip counts against the float64 reference, under the same dropout seed."""
    torch.manual_seed(1)
    with fusedrnn.use_backend("reference"):
        oracle = copy.deepcopy(module).to(device_of(backend), dtype)
        # On a GPU, masks for one seed differ between dtypes.
        dropping = any(getattr(module, name, 0) for name in ("dropout", "weight_dropout"))
        oracle = oracle if dropping and device_of(backend) == "cuda" else oracle.double()
        expected = results(oracle, *args, **options)
    torch.manual_seed(1)
    got, counts = results_on(backend, module, *args, dtype=dtype, **options)
    assert_matches(got, expected, dtype)
    if dtype == torch.float32:
        assert counts == oracle.clip_stats()


def random_case(seed, *, kind="LSTM", sizes=(1, 3, 16, 21, 40), rows=(1, 2, 7, 19), most_steps=7):
    """(module, input, hx, forward options), with each option on about half the time."""
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def maybe(value, otherwise=None):
        return value if draw.random() < 0.45 else otherwise

    T, B, inputs, H = draw.randint(1, most_steps), draw.choice(rows), draw.choice(sizes), draw.choice(sizes)
    R = maybe(draw.randrange(H), 0)
    mode = draw.choice(["joint", "joint", "split", "value"])
    clipping = {"clip_mode": mode, "clip_threshold": draw.choice([None, 0.3, 0.2 * H**0.5, 0.2 * H**0.5])}
    start = draw.randrange(T + 1)
    options = {
        "lengths": maybe(torch.randint(0, T + 1, (B,))),
        "grad_window": maybe((maybe(None, start), maybe(None, start + draw.randint(1, T)))),
    }
    if kind == "LSTM" and seed % 3 == 2:
        module = fusedrnn.LSTMP(
            inputs,
            H,
            R,
            maybe(draw.choice(sizes), 0) if R else 0,
            delay=draw.choice([-3, -2, -1, 1, 2, 3]),
            decay_time=maybe(10) if mode == "joint" else None,
            zeroing_threshold=None if mode == "value" else maybe(0.15 * H**0.5),
            zeroing_interval=4,
            **clipping,
        )
        options["first_frame_time"], shape = draw.randint(-5, 5), (T, B)
    else:
        layers = draw.choice([1, 1, 2])
        arguments = arguments_for(
            kind,
            bias=draw.random() < 0.8,
            batch_first=maybe(True, False),
            dropout=maybe(0.25, 0) if layers > 1 else 0,
            bidirectional=maybe(True, False),
            proj_size=R,
            peephole=maybe(True, False),
            bptt_steps=maybe(draw.randint(1, 4)),
            weight_dropout=maybe(0.25, 0),
            recurrent_dropout=maybe(0.25, 0),
        )
        module = getattr(fusedrnn, kind)(inputs, H, layers, **arguments, **clipping)
        shape = (B, T) if module.batch_first else (T, B)
        options["reset"] = maybe(torch.rand(shape) < 0.25)
    return with_peepholes(module), torch.randn(*shape, inputs), maybe(None, random_state(module, B)), options
