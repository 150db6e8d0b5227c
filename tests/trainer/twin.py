"""The language-model recipe again in stock PyTorch, to hold the trainer's losses against."""

import torch
import torch.nn.functional as F
from torch import nn

from fusedrnn.cli.command import make_parser
from fusedrnn.trainer.recipes.lm import LanguageModelling
from fusedrnn.trainer.settings import settle
from tests.trainer.runs import command, metrics, train


def held_dropout(sequence, probability):
    return sequence * F.dropout(torch.ones_like(sequence[0]), probability)


def twin_losses(flags, steps, nudged=False):
    """Starts from the recipe's weights and windows, and draws each mask when the trainer draws it.

    With `nudged`, each initial weight moves to a neighbouring float, which is what one rounding can do.
    """
    kind = LanguageModelling
    settings = settle(kind.settings_type, kind.presets, vars(make_parser().parse_args(flags)), None)
    corpus = kind.read_corpus(settings, 1)
    torch.manual_seed(settings.seed)
    recipe = kind(settings, corpus.metadata, torch.device("cpu"))
    recipe.initialise()

    model = recipe.model
    if nudged:
        for weight in model.parameters():
            weight.data = weight.data.nextafter(torch.randn_like(weight))
    layers = [nn.LSTM(ours.input_size, ours.hidden_size, proj_size=ours.proj_size) for ours in model.layers]
    weights = [dict(ours.named_parameters()) for ours in model.layers]
    table, decoder = model.embedding.weight, model.decoder
    optimizer = torch.optim.SGD(model.parameters(), weight_decay=settings.weight_decay)
    states, losses = [None] * len(layers), []
    torch.manual_seed(settings.seed + 1)
    for window in recipe.batches(corpus.train, 0, 0, 1)[:steps]:
        words, targets = window[:-1], window[1:]
        sequence = F.embedding(words, table * F.dropout(torch.ones(len(table), 1), settings.word_dropout))
        for index, layer in enumerate(layers):
            sequence = held_dropout(sequence, settings.layer_dropout if index else settings.input_dropout)
            thinned = {"weight_hh_l0": F.dropout(weights[index]["weight_hh_l0"], settings.weight_dropout)}
            sequence, state = torch.func.functional_call(
                layer, weights[index] | thinned, (sequence, states[index])
            )
            states[index] = tuple(part.detach() for part in state)
        dropped = held_dropout(sequence, settings.output_dropout)
        loss = F.cross_entropy(decoder(dropped).flatten(0, 1), targets.flatten())
        penalty = settings.activation_penalty * dropped.pow(2).mean()
        if len(sequence) > 1:
            penalty = penalty + settings.change_penalty * (sequence[1:] - sequence[:-1]).pow(2).mean()

        optimizer.zero_grad()
        (loss + penalty).backward()
        nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        scale = len(words) / settings.window if settings.vary_window else 1
        optimizer.param_groups[0]["lr"] = settings.lr * scale
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def both_losses(data, out, flags, steps):
    """The trainer's loss and the twin's at each of the first `steps` steps, which must fit in an epoch."""
    flags = [*flags, "--device", "cpu", "--max-steps", steps]
    ours = [line["loss"] for line in metrics(train(data, out, *flags), "train")]
    return torch.tensor(ours), twin_losses(command(data, out, *flags), steps)
