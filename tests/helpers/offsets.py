"""Finds offsets that could pass 2**31, in a kernel's intermediate code (TTIR). That needs no such memory."""

import re

_NAME = r"%[\w.$-]+"


def narrow_products(ttir):
    """The multiplications in 32 bits of a number that grows with T or B. Any such offset needs one.

    What grows is each integer argument, and all that is computed from those. A quotient, such as the index
    of a batch tile or of a window, may be multiplied once: that gives a row or a step again.
    """
    signature, _, body = ttir.partition("tt.func public")[2].partition("\n")
    kinds, found = dict.fromkeys(re.findall(rf"({_NAME}): i(?:32|64)\b", signature), "size"), []
    assert kinds, "the kernel has no sizes among its arguments"
    for line in (line.partition(" loc(")[0].strip() for line in body.splitlines()):
        defined, _, rest = line.partition(" = ")
        if "scf.for" in line:  # its counter is like its bounds
            defined, rest = re.search(rf"scf\.for ({_NAME}) = (.*?) step", line).groups()
        op, given = rest.partition(" ")[0], {kinds.get(name) for name in re.findall(_NAME, rest)} - {None}
        kind = "size" if "size" in given else "quotient" if given else None
        if op in ("arith.remsi", "arith.cmpi", "tt.load"):  # such as a step's slot, a mask, or data
            kind = None
        elif kind and op == "arith.divsi":
            kind = "quotient"
        elif kind and op in ("arith.muli", "arith.shli"):
            kind = "size"
            found += [line] if "quotient" not in given and re.search(r"i32>?$", line) else []
        kinds |= dict.fromkeys(re.findall(_NAME, defined), kind)
    return found
