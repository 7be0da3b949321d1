"""The IR's text form, which docs/ir.md describes. `ir.printer.show` writes it, and `ir.parse` reads it."""

__all__: list[str] = []
