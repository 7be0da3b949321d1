"""Tracing a function of NumPy arrays into IR. NumPy itself works out each result's shape and type, on stand-ins."""

__all__: list[str] = []
