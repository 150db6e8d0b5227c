"""Turns one step of a recurrence, written in PyTorch, into time loops that name no back end.

In the order in which a step passes through them:

- `record`: runs the step's Python at every call, and notes its PyTorch calls without running them.
- `hoist`: picks the calls that run once, before the loop, and runs them.
- `lower`: turns the other calls into `expressions` on pieces of a row, with the table in `elementwise`.
- `differentiate`: adds the expressions of the gradients. The result is a `graph`, which an export stores.
- `schedule`: adds the masks and the clip, and orders the work into the loops of `fusedrnn.loop_types`.
"""
