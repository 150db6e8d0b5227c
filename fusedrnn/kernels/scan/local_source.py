"""Prints a loop whose weights fit one program, which then carries a few whole rows through all the steps.

Nothing passes between programs, and an operand goes from the registers of a pass straight to its product.
"""

from fusedrnn.kernels.scan.schedule import Phase
from fusedrnn.kernels.scan.source import KernelPrinter
from fusedrnn.kernels.scan.spans import Span


class LocalPrinter(KernelPrinter):
    def _load_weights(self) -> None:
        numbers = {each.product.matrix: each.number for each in self.schedule.products}
        for index, (depth, width) in enumerate(self.schedule.weight_blocks):
            product = f"PRODUCT{numbers[depth.buffer]}"
            first = f"matrix{depth.buffer}_ptr + {width.start} * {product}.DEPTH + {depth.start}"
            padded = self.tiles.padded_block(depth, width)
            sizes = f"{depth.width}, {width.width}, {padded[0]}, {padded[1]}"
            self.line(f"block{index} = weight_block({first}, {sizes}, {product})")

    def _products(self, phase: Phase) -> None:
        for each in phase.products:
            matrix, depths = each.product.matrix, self.schedule.pieces(each.product.operand)
            operands = "".join(f"{self._operand(depth, matrix)}, " for depth in depths)
            for width in self.schedule.pieces(each.product.result):
                places = ((depth._replace(buffer=matrix), width._replace(buffer=matrix)) for depth in depths)
                blocks = "".join(f"block{self.schedule.weight_blocks.index(place)}, " for place in places)
                sums = self.assign(f"product_of_blocks(({operands}), ({blocks}), PRODUCT{each.number})")
                self.store(width, self._columns(width.width), sums)

    def _operand(self, piece: Span, matrix: int) -> str:
        """A piece of an operand in the weights' dtype. Its padding may hold NaN, so that is set to zero."""
        count, value = self.tiles.padded_block(piece, piece)[0], self._held(piece, self.known)
        value = f"tl.where(tl.arange(0, {count})[None, :] < {piece.width}, {value}, 0.0)"
        value = f"tl.broadcast_to({value}, {self.tiles.BLOCK_B, count})"
        return self.assign(f"{value}.to(matrix{matrix}_ptr.dtype.element_ty)", "operand")

    def _name_tile(self) -> None:
        self._name_rows("first_row", self.tiles.BLOCK_B)

    def _columns(self, width: int) -> str:
        return f"tl.arange(0, {self.tiles.padded(width)})[None, :]"

    def _shape(self, width: int) -> tuple[int, int]:
        return self.tiles.BLOCK_B, self.tiles.padded(width)

    def _held(self, span: Span, variables: dict[Span, str]) -> str | None:
        """A span that was written in other pieces is put together from them."""
        if span in variables:
            return variables[span]
        missing, pieces = set(range(span.start, span.start + span.width)), []
        for piece in variables:
            columns = range(piece.start, piece.start + piece.width)
            if piece.buffer == span.buffer and not missing.isdisjoint(columns):
                missing.difference_update(columns)
                pieces.append(piece)
        if missing:
            return None
        value = "0.0"
        for piece in pieces:
            tile = f"tl.broadcast_to({variables[piece]}, {self._shape(piece.width)})"
            places = f"{self._columns(span.width)} + {span.start - piece.start}"
            value = self.assign(f"placed({tile}, {places}, {piece.width}, {value})")
        return value
