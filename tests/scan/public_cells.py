"""Cells of other packages, as their users call them. Each function skips if its package is not installed."""

import warnings

import pytest
import torch


def package(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some use parts of PyTorch that are deprecated
        return pytest.importorskip(name)


# Each takes H and a function that makes a tensor of zeros. It returns the module, a step and the first state.


def leaky(H, zeros):
    neuron = package("snntorch").Leaky(torch.full((H,), 0.9), learn_beta=True, learn_threshold=True)
    return neuron, lambda mem, x: neuron(x, mem)[::-1], zeros()


def synaptic(H, zeros):
    def step(state, x):
        spike, *state = neuron(x, *state)
        return state, spike

    neuron = package("snntorch").Synaptic(0.7, 0.8, learn_alpha=True, learn_beta=True)
    return neuron, step, [zeros(), zeros()]


def recurrent_leaky(H, zeros):
    def step(state, x):
        spike, mem = neuron(x, *state)
        return (spike, mem), spike

    neuron = package("snntorch").RLeaky(0.8, linear_features=H, learn_beta=True)
    return neuron, step, (zeros(), zeros())


def recurrent_lif(H, zeros):
    norse = package("norse.torch")
    cell = norse.LIFRecurrentCell(H, H)
    return cell, lambda state, x: cell(x, state)[::-1], norse.LIFState(zeros(), zeros(), zeros())


def closed_form(H, zeros):
    cell = package("ncps.torch").CfCCell(H, H)
    return cell, lambda h, x: cell(x, h, 1.0)[::-1], zeros()


def liquid(H, zeros):
    cell = package("ncps.torch").LTCCell(package("ncps.wirings").FullyConnected(H), H)
    return cell, lambda h, x: cell(x, h)[::-1], zeros()


CELLS = {
    "snnTorch's Leaky": leaky,
    "snnTorch's Synaptic": synaptic,
    "snnTorch's RLeaky": recurrent_leaky,
    "Norse's LIFRecurrentCell": recurrent_lif,
    "ncps's CfCCell": closed_form,
    "ncps's LTCCell": liquid,
}
