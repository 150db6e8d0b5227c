"""Which results of a scan require a gradient: those that would in its loop."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from torch import Tensor

from fusedrnn.records.scan import NO_CLIP, ScanOptions

Sources = frozenset[int]  # the tensors of the record that can pass their need of a gradient to a value


def sources_of(tensor: Tensor, leaves: Mapping[Tensor, Sources]) -> Sources:
    """Follow autograd's graph from a dummy back to these leaves."""
    found, seen, pending = set[int](), set[Any](), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            found.update(leaves.get(getattr(node, "variable", None), ()))  # type: ignore[arg-type]
            pending += [earlier for earlier, _ in node.next_functions]
    return frozenset(found)


def results_requiring_grad(
    sources: Sequence[Sources], states: int, given: set[int], steps: int, options: ScanOptions, masked: bool
) -> Container[int]:
    """Places among the last states and the outputs, if the tensors `given` require a gradient.

    `sources` has an entry for each result of a step. With `masked`, a row may keep its state past any step.
    A clip joins the states: if one requires a gradient, so do all that the next step reads.
    """
    clips = options.clip_mode != NO_CLIP
    others, carried, found = given.difference(range(states)), given.intersection(range(states)), set[int]()
    for t in reversed(range(steps)) if options.reverse else range(steps):
        later = t + options.reverse
        if options.bptt_steps and 0 < later < steps and later % options.bptt_steps == 0 and not masked:
            carried = set()
        results = {k for k, each in enumerate(sources) if not each.isdisjoint(others | carried)}
        written, kept = results.intersection(range(states)), carried if masked else set()
        found.update(results | kept if clips else results - written)
        before, carried = carried, set(range(states)) if clips and written else written | kept
        if carried == before and not options.bptt_steps:
            break
    return found if clips else found | carried
