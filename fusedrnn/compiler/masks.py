"""The masks by which a loop follows `lengths`, resets and truncation. Each is 1 or 0, for each token."""

from typing import NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Row, Source
from fusedrnn.records.scan import CUT, MASKED_BY

MASKS = Source("masks")
ACTIVE, READS, LEARNS, PASSES, INTERIOR = (ex.load(MASKS, column, 1) for column in range(len(MASKED_BY)))
MASKS_BY_FLAGS = tuple(tuple(float(not flags & bits) for bits in MASKED_BY) for flags in range(2 * CUT))


class Masking(NamedTuple):
    on: bool  # if not, the call has no flags, and its loop does without the masks

    def where(self, mask: Expr, value: Expr, otherwise: Expr | float = 0) -> Expr:
        return ex.where(mask, value, otherwise) if self.on else value

    def carried(self, carry: Source, row: Row) -> Row:
        """Past a row's end, its state and that state's gradient pass by unchanged."""
        old = ex.load(carry, 0, ex.width_of(row))
        return ex.combine(lambda *pieces: self.where(ACTIVE, *pieces), row, (old,))
