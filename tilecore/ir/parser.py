"""From text to a verified kernel."""

from __future__ import annotations

import re

from tilecore.errors import Loc, ParseError
from tilecore.ir.kernel import Kernel
from tilecore.ir.text.reading import Reader
from tilecore.ir.text.syntax import VERSION
from tilecore.ir.verify import VerifyError, verify

__all__: list[str] = []


def parse(text: str, file: str) -> Kernel:
    if not isinstance(text, str):
        raise ParseError(f"parse takes a str, not {type(text).__name__}", Loc(file, 1))
    found = re.search(r"^tilecore ir ([0-9]{1,9})\b", text[:10000].removeprefix("\ufeff"), re.MULTILINE)
    if found and int(found[1]) > VERSION:  # before its tokens are cut, since a later version may have others
        message = f"this is version {found[1]} of the text form, and {VERSION} is the last known; upgrade tilecore"
        raise ParseError(message, Loc(file, found.string.count("\n", 0, found.start()) + 1), 13, found[0])
    reader = Reader(text, file)
    try:
        verify(kernel := reader.kernel())
    except VerifyError as error:
        reader.fail(error.rule, reader.starts.get(id(error.culprit), reader.starts[id(kernel)]))
    except RecursionError:
        reader.fail("the text is nested too deeply")
    return kernel
