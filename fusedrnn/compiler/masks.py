"""The masks by which a loop follows `lengths`, resets and truncation. Each is 1 or 0, for each token."""

from typing import NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Row, Source
from fusedrnn.records import scan

MASKS = Source("masks")
CUT = 16  # a flag beside those of `scan`: no gradient goes back from this step to the state that it read

# Each mask is 1 where none of these flags is set.
_UNLESS = {
    "the row has not ended": scan.SKIP,
    "the step reads its state": scan.SKIP | scan.CLEAR,
    "the step has a gradient": scan.SKIP | scan.FROZEN,
    "the state gets a gradient": scan.SKIP | scan.CLEAR | scan.FROZEN | CUT,
    "no gradient is zeroed": scan.BOUNDARY,
}
ACTIVE, READS, LEARNS, PASSES, INTERIOR = (ex.load(MASKS, column, 1) for column in range(len(_UNLESS)))
MASKS_BY_FLAGS = tuple(
    tuple(float(not flags & bits) for bits in _UNLESS.values()) for flags in range(2 * CUT)
)


class Masking(NamedTuple):
    on: bool  # if not, the call has no flags, and its loop does without the masks

    def where(self, mask: Expr, value: Expr, otherwise: Expr | float = 0) -> Expr:
        return ex.where(mask, value, otherwise) if self.on else value

    def carried(self, carry: Source, row: Row) -> Row:
        """Past a row's end, its state and that state's gradient pass by unchanged."""
        old = ex.load(carry, 0, ex.width_of(row))
        return ex.combine(lambda *pieces: self.where(ACTIVE, *pieces), row, (old,))
