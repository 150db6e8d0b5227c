"""`NaturalGradient` among the rest of PyTorch: state, overflow, autocast, compiling and bad arguments."""

import copy
import io

import pytest
import torch
from torch import nn

import fusedrnn
from fusedrnn.optim import NaturalGradient
from tests.helpers.compare import assert_matches
from tests.trainer.runs import assert_same_bits


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Linear(3, 5, bias=False)
        self.lstm = fusedrnn.LSTM(5, 4, peephole=True)
        self.out = nn.Linear(4, 1)  # a width of one has nothing to precondition

    def forward(self, x):
        return self.out(input=self.lstm(self.front(x).relu_())[0])


@pytest.fixture
def model():
    return Tagger()


def gradients(model, x, scale=1.0):
    model.zero_grad()
    (scale * model(x).float().sin().sum()).backward()
    return {name: weight.grad / scale for name, weight in model.named_parameters()}


def test_remove_gives_the_plain_gradients_back(model):
    x, keys = torch.randn(6, 4, 3), model.state_dict().keys()
    plain, natural = gradients(model, x), NaturalGradient(model)
    changed = gradients(model, x)
    assert not any(torch.allclose(changed[name], plain[name], rtol=1e-3) for name in plain)
    assert model.state_dict().keys() == keys
    with pytest.raises(ValueError, match="already has"):
        NaturalGradient(model)
    natural.remove()
    natural.remove()
    assert_same_bits(gradients(model, x), plain)


def test_an_exported_program_has_the_plain_gradients(model):
    x, plain = torch.randn(6, 2, 3), copy.deepcopy(model)
    NaturalGradient(model)
    program = torch.export.export(model, (x,)).module()
    for each in (program, plain):
        each(x).square().sum().backward()
    assert_matches(*({name: p.grad for name, p in each.named_parameters()} for each in (program, plain)))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_second_derivative_raises(kind, backend):
    layer = getattr(fusedrnn, kind)(3, 4)
    NaturalGradient(layer)
    x, h = torch.randn(5, 2, 3, requires_grad=True), torch.randn(1, 2, 4, requires_grad=True)
    with fusedrnn.use_backend(backend):
        loss = layer(x, (h, h) if kind == "LSTM" else h)[0].sum()
    for first in torch.autograd.grad(loss, [x, h, layer.weight_hh_l0], create_graph=True):
        with pytest.raises(RuntimeError, match="NaturalGradient has no second derivative"):
            torch.autograd.grad(loss + first.square().sum(), layer.weight_hh_l0, retain_graph=True)


def test_auto_leaves_the_native_lstm():
    lstm, x = fusedrnn.LSTM(3, 4), torch.randn(2, 2, 3)
    NaturalGradient(lstm)
    assert "native" not in fusedrnn.explain(lstm, x).split()
    with fusedrnn.use_backend("native"), pytest.raises(RuntimeError, match="natural.gradient"):
        lstm(x)


def test_saved_state_and_copies_go_on_with_the_same_bits(model):
    fresh, batches = copy.deepcopy(model), torch.randn(16, 6, 4, 3)
    natural, file = NaturalGradient(model), io.BytesIO()
    for x in batches[:12]:
        gradients(model, x)
    torch.save(natural.state_dict(), file)
    NaturalGradient(fresh).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    twin = copy.deepcopy(model)
    for x in batches[12:]:
        expected = gradients(model, x)
        assert_same_bits([gradients(fresh, x), gradients(twin, x)], [expected, expected])
    with pytest.raises(ValueError, match="other sizes or ranks"):
        NaturalGradient(Tagger(), rank_in=1).load_state_dict(natural.state_dict())
    with pytest.raises(ValueError, match="another model"):
        NaturalGradient(nn.Linear(2, 2)).load_state_dict(natural.state_dict())


@pytest.mark.parametrize("warm", [0, 2])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rows_that_are_not_finite_leave_the_estimates(model, warm, bad):
    natural, x = NaturalGradient(model, max_change_per_sample=0.01, lr=1.0), torch.randn(6, 4, 3)
    for _ in range(warm):
        gradients(model, x)
    before = copy.deepcopy(natural.state_dict())
    model.zero_grad()
    (bad * model(x).sum()).backward()
    assert not any(weight.grad.isfinite().all() for weight in model.parameters())
    assert_same_bits(natural.state_dict(), before)


def test_no_rows_and_zero_rows(model):
    natural = NaturalGradient(model, max_change_per_sample=0.01, lr=1.0)
    model.out(torch.zeros(0, 4)).sum().backward()
    model.lstm(torch.randn(3, 2, 5), lengths=[0, 0])[0].sum().backward()
    assert natural.state_dict()["lstm.l0.gates.input"] == {"calls": 0}
    for _ in range(3):
        (0 * model(torch.zeros(6, 4, 3)).sum()).backward()
    assert not any(weight.grad.any() for weight in model.parameters())
    assert all(
        grad.isfinite().all() and grad.any() for grad in gradients(model, torch.randn(6, 4, 3)).values()
    )


def test_the_limit_bounds_a_step_and_follows_the_rate():
    layer, rate = nn.Linear(4, 3), 2.0
    NaturalGradient(layer, max_change_per_sample=0.01, lr=lambda: rate)
    for rate in (2.0, 0.25):
        step = rate * torch.cat([grad.flatten() for grad in gradients(layer, torch.randn(1, 4)).values()])
        assert step.norm() == pytest.approx(0.01, rel=1e-4)  # for one row the bound is the norm itself


def test_a_changing_loss_scale_changes_nothing(model):
    scaled, scale = copy.deepcopy(model), 1.0
    NaturalGradient(model, max_change_per_sample=0.01, lr=1.0)
    NaturalGradient(scaled, max_change_per_sample=0.01, lr=1.0, grad_scale=lambda: scale)
    for scale in (65536.0, 256.0, 1024.0):
        x = torch.randn(6, 4, 3)
        assert_matches(gradients(scaled, x, scale), gradients(model, x))
    with torch.autocast("cpu", torch.float16), pytest.raises(RuntimeError, match="needs grad_scale"):
        model(x)


def test_autocast_and_compile_give_the_same_gradients(model):
    narrow, compiled, x = copy.deepcopy(model), copy.deepcopy(model), torch.randn(6, 4, 3)
    for each in (model, narrow, compiled):
        NaturalGradient(each)
    expected = gradients(model, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(gradients(narrow, x), expected, torch.bfloat16)
    compiled.compile(backend="aot_eager")
    assert_matches(gradients(compiled, x), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"rank_in": 0},
        {"rank_out": 2.5},
        {"rank_peephole": 0},
        {"update_period": True},
        {"num_samples_history": 0},
        {"alpha": -1},
        {"max_change_per_sample": 0, "lr": 1},
        {"max_change_per_sample": 0.075},
        {"lr": -1},
        {"grad_scale": 0},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(model, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        NaturalGradient(model, **options)


@pytest.mark.parametrize("module, cause", [(nn.LSTM(2, 2), "convert"), (nn.LazyLinear(2), "no sizes")])
def test_a_model_with_nothing_to_precondition_is_refused(module, cause):
    with pytest.raises(ValueError, match=cause):
        NaturalGradient(module)
