"""Turns a record into a graph: `hoist` picks what runs before the loop, `lowering` makes expressions of the
rest, and `differentiate` adds their gradients."""
