"""The inputs and references are the headline suite's."""

from headline.workloads import of

__all__ = ["of"]
