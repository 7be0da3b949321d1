"""For authors of passes and backends: compare results with those of the interpreter, which defines the language."""

from tilecore.testing.bisecting import bisect
from tilecore.testing.comparing import check_pass, interpret
from tilecore.testing.conformance import CASES, check_backend, check_case
from tilecore.testing.reducing import reduce

__all__ = ["CASES", "bisect", "check_backend", "check_case", "check_pass", "interpret", "reduce"]
