"""`fusedrnn.saturation`, against Kaldi's statistics and against the layers themselves."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import fusedrnn
from tests.helpers.kaldi import KaldiNetwork, kaldi_case

CASES = "noclip clip clip_zero decay delay3 min_deriv_time_in_labels no_projection reverse two_layers".split()


@pytest.fixture(autouse=True)
def on_the_reference():
    with fusedrnn.use_backend("reference"):
        yield


@pytest.mark.parametrize("name", CASES)
def test_it_gives_kaldis_statistics(name):
    case = kaldi_case(f"fast_{name}")
    network, x = KaldiNetwork(case), torch.tensor(case["input"])
    for k, layer in enumerate(network.layers):
        got = fusedrnn.saturation(layer, x, grad_window=network.window, first_frame_time=network.first)["l0"]
        expected = case["expected"][f"activation_stats_l{k}"]
        values, slopes = torch.tensor(expected["value_avg"]), torch.tensor(expected["deriv_avg"])
        torch.testing.assert_close(tuple(got), (values, slopes), atol=case["tolerance"], rtol=0)
        i, f, g, o, c = slopes.mean(1).tolist()
        assert got.saturation == pytest.approx(1 - (4 * (i + f + o) + g + c) / 5, abs=1e-5)
        x = layer(x)[0]


def test_the_second_layer_reads_what_the_first_gives_and_nothing_changes():
    options = {"bidirectional": True, "proj_size": 2, "peephole": True, "batch_first": True}
    stack = fusedrnn.LSTM(3, 4, 2, dropout=0.5, weight_dropout=0.5, **options)
    first, second = fusedrnn.LSTM(3, 4, **options), fusedrnn.LSTM(4, 4, **options)
    for name, weight in stack.state_dict().items():
        getattr(first if "l0" in name else second, name.replace("l1", "l0")).data.copy_(weight.normal_())
    x, (h, c) = torch.randn(3, 5, 3), (torch.randn(4, 3, 2), torch.randn(4, 3, 4))
    x[1, 2:] = torch.nan
    rows = {"lengths": [5, 2, 4], "reset": torch.rand(3, 5) < 0.3}
    draws = torch.get_rng_state()
    got = fusedrnn.saturation(stack, x, (h, c), **rows)
    assert stack.training and torch.get_rng_state().equal(draws)
    assert list(got) == ["l0", "l0_reverse", "l1", "l1_reverse"] and not got["l0"].value_avg.requires_grad
    expected = fusedrnn.saturation(second, first(x, (h[:2], c[:2]), **rows)[0], (h[2:], c[2:]), **rows)
    torch.testing.assert_close([got["l1"], got["l1_reverse"]], list(expected.values()))

    packed = pack_padded_sequence(x, [5, 2, 4], batch_first=True, enforce_sorted=False)
    padded = fusedrnn.saturation(stack, x, (h, c), lengths=[5, 2, 4])
    torch.testing.assert_close(fusedrnn.saturation(stack, packed, (h, c)), padded)


def test_a_carried_state_equals_a_window():
    layer, x = fusedrnn.LSTMP(3, 4, 2, 1, delay=-2, decay_time=9), torch.randn(8, 2, 3)
    carried = fusedrnn.saturation(layer, x[3:], layer(x[:3])[1])
    torch.testing.assert_close(carried, fusedrnn.saturation(layer, x, grad_window=(3, None)))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="GRU"):
        fusedrnn.saturation(fusedrnn.GRU(3, 4), torch.zeros(2, 1, 3))
    with pytest.raises(ValueError, match="at least one row"):
        fusedrnn.saturation(fusedrnn.LSTM(3, 4), torch.zeros(2, 1, 3), lengths=[0])
