"""Turns one step of a recurrence, written in PyTorch, into time loops that name no back end.

The stages, each with the files that serve it:

1. `record` runs the step's Python at every call, and notes its PyTorch calls without running them.
   (`recorder`, `calls`, `signatures`, `custom_functions`)
   It stops the step before any side effect. (`side_effects`, `harmless`, `tracing`, `frames`)
   Two records of a cell show what state it makes of None. (`history`)
2. `hoist` picks the calls that run once, before the loop, and runs them. (`replay`)
3. `lower` turns the other calls into `expressions` on pieces of a row.
   (`elements`, `inputs`, and the two tables of the ops that compile: `elementwise` and `rules`)
   It also bounds the `integers`, and notes which results need gradients. (`gradient_flow`)
4. `differentiate` adds the gradients. The result is a `graph`, which an export stores. (`derivatives`)
5. `schedule` adds the masks and the clip, and decides what is saved. `loops` then orders the work into the
   loops of `fusedrnn.loop_types`.

`step` runs stages 2 to 4, once for each record. Any of stages 1 to 4 may raise `errors.Unsupported`.
"""
