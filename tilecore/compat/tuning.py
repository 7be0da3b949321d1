"""The tuner's builder, under a forced target."""

from __future__ import annotations

from typing import Any

from tilecore import tuning
from tilecore.compat.host import targeted


class AutoTuner(tuning.AutoTuner):
    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        self.set_compile_args()

    def set_compile_args(self, *args: Any, **options: Any) -> Any:
        return super().set_compile_args(*args, **targeted(options))
