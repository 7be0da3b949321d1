"""What the compiler chose for a kernel, and why: as text, or as a web page."""

from tilecore.explain.page import as_page
from tilecore.explain.sections import as_text

__all__ = ["as_page", "as_text"]
