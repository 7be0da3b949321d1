"""The error for what has no derivative."""

from tilecore.errors import TileError


class NotDifferentiableError(TileError):
    """A gradient would have to pass through something that has none, or that cannot be run backwards."""
