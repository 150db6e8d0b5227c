"""The stable way to call the ops without a module."""

__all__: list[str] = []
