"""Ready-made cells in plain PyTorch. `Recurrent(cell)` compiles one into a fused loop over a sequence.

Each is called as `nn.LSTMCell` is: `cell(input, hx) -> state`, where the input is [B, I] or [I] and
`hx=None` is a state of zeros. Nothing in them is special to fusedrnn, so you can start a cell of
your own from a copy.
"""

from fusedrnn.cells.layer_norm import LayerNormGRUCell, LayerNormLSTMCell
from fusedrnn.cells.slstm import SLSTMCell
from fusedrnn.cells.zoneout import Zoneout
from fusedrnn.ops.scan import nests as _nests
from fusedrnn.ops.scan import step as _step

__all__ = ["LayerNormGRUCell", "LayerNormLSTMCell", "SLSTMCell", "Zoneout"]

_step.START_FROM_ZEROS |= {
    LayerNormGRUCell.forward: _nests.ALONE,
    LayerNormLSTMCell.forward: _step.PAIR,
    SLSTMCell.forward: _nests.tuple_of(*[_nests.ALONE] * 4),
    Zoneout.forward: "cell",
}
