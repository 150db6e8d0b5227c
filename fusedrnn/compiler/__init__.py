"""Turns one step of a recurrence, written in PyTorch, into time loops that name no back end.

1. `capture` runs a user's step at every call, and makes a record of its PyTorch calls without running them.
2. `lower` turns a record into a `graph` of `expressions` on pieces of a row, with its derivative. An exported
   program stores that as text (`graph_text`), and a second derivative runs it in PyTorch (`interpret`).
3. `schedule` adds the `masks` and the `clip`, decides what is saved, and orders the work into loops.

`step` lowers each record once, and `fixed_step` lowers a step of our own. Stages 1 and 2 may raise
`errors.Unsupported`.
"""
