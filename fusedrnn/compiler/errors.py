"""Why a step does not compile, and which of the user's lines is to blame."""

import os
from types import FrameType

import torch

Line = tuple[str, int] | None  # the file and the line

# No line in these folders is blamed. The ready-made cells are not among them: they are steps too.
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
LIBRARY_FOLDERS = (
    os.path.join(os.path.dirname(torch.__file__), ""),
    *(os.path.join(_PACKAGE, name) for name in ("compiler", "nn", "ops", "reference", "torch_compat")),
)


class Unsupported(Exception):
    """The step must run as a plain loop. The text completes the sentence "It does not compile: ..."."""

    line: Line = None

    def at(self, line: Line) -> "Unsupported":
        """Blame this line, unless one has been blamed already."""
        self.line = self.line or line
        return self

    def __str__(self) -> str:
        return super().__str__() + (f", at {self.line[0]}:{self.line[1]}" if self.line else "")


class TracingError(Unsupported):
    """The step raised when it was traced. Only running it tells whether it has a mistake of its own."""


def users_line(frame: FrameType | None) -> Line:
    """The nearest line outside the libraries, from this frame outwards."""
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)
