"""The flags and clip modes of `fusedrnn.records.scan`, as constants that a Triton kernel may read."""

import triton.language as tl

from fusedrnn.records import scan

SKIP, CLEAR = tl.constexpr(scan.SKIP), tl.constexpr(scan.CLEAR)
FROZEN, BOUNDARY = tl.constexpr(scan.FROZEN), tl.constexpr(scan.BOUNDARY)
JOINT, SPLIT, VALUE = tl.constexpr(scan.JOINT), tl.constexpr(scan.SPLIT), tl.constexpr(scan.VALUE)
