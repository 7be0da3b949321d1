"""Another home of `tilecore.analysis.lifetimes`, for plugins that import it from here."""

from tilecore.analysis import Lifetime, lifetimes

__all__ = ["Lifetime", "lifetimes"]
