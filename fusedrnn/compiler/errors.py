"""Why a step does not compile."""


class Unsupported(Exception):
    """The step must run as a plain loop. The text completes the sentence "It does not compile: ..."."""

    line: tuple[str, int] | None = None  # the file and the line, in the user's code

    def at(self, line: tuple[str, int] | None) -> "Unsupported":
        """Blame this line, unless one has been blamed already."""
        self.line = self.line or line
        return self

    def __str__(self) -> str:
        return super().__str__() + (f", at {self.line[0]}:{self.line[1]}" if self.line else "")


class TracingError(Unsupported):
    """The step raised when it was traced. Only running it tells whether it has a mistake of its own."""
