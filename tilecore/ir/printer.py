"""IR as text. It resembles Python, and `ir.parse` reads a kernel's text back. docs/ir.md describes the form.

A statement with no form of its own, such as a plugin's, is printed from its fields, leaving out defaults.
Distinct variables or buffers of one name are told apart by a suffix: `i`, `i_1`.
"""

from __future__ import annotations

from typing import Any

from tilecore.ir.expr import Expr, describe

__all__ = ["show"]


def show(value: Any, *, locations: bool = False) -> str:
    """A kernel, a launch, a statement, a body or any other IR value, as text.

    With `locations`, each statement ends with the file and line that it came from.
    """
    from tilecore.ir.text.writing import Writer  # which a hit of the cache never loads

    return Writer(locations).text(value)


describe.register(Expr, show)
