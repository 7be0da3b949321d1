"""For authors of passes and backends: compare results with those of the interpreter, which defines the language."""

from tilecore.testing.comparing import check_pass, interpret
from tilecore.testing.conformance import CASES, check_backend, check_case

__all__ = ["CASES", "check_backend", "check_case", "check_pass", "interpret"]
