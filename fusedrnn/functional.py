"""The stable way to call the ops without a module."""

from fusedrnn.cells.matrix_states import gated_delta_rule, selective_scan
from fusedrnn.ops.clip import clip_gradient
from fusedrnn.ops.cross_entropy import linear_cross_entropy
from fusedrnn.ops.embedding import embedding
from fusedrnn.ops.embedding_bag import embedding_bag
from fusedrnn.ops.lstm import lstm
from fusedrnn.ops.max_change import max_change
from fusedrnn.ops.rnnt import rnnt_joint_loss, rnnt_loss
from fusedrnn.ops.scan.call import scan

__all__ = [
    "clip_gradient",
    "embedding",
    "embedding_bag",
    "gated_delta_rule",
    "linear_cross_entropy",
    "lstm",
    "max_change",
    "rnnt_joint_loss",
    "rnnt_loss",
    "scan",
    "selective_scan",
]
