"""What a row runs on, and how its results are checked. Tensors are made on torch's default device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

TOLERANCE, FP8_TOLERANCE = 1e-2, 3e-2  # a tie that is rounded the other way moves an fp8 number by up to an eighth


@dataclass
class Workload:
    inputs: list[torch.Tensor]
    expected: list[torch.Tensor]
    outputs: list[torch.Tensor]
    vendor: Callable | None = None
    triton_args: tuple = ()
    flops: float = 0.0
    moved: int = 0  # bytes, where the program does not pass over each tensor once
    starts: Sequence[torch.Tensor | float] = ()  # what each output holds before a check, if it is not blank
    scratch: Sequence[torch.Tensor] = ()
    tolerance: float = TOLERANCE

    @property
    def tensors(self):
        return [*self.inputs, *self.outputs, *self.scratch]

    def check(self, launch):
        """Reset the outputs and launch. Returns what is wrong with the results, if anything."""
        for output, start in zip(self.outputs, self.starts or map(blank, self.outputs), strict=True):
            output.copy_(torch.as_tensor(start))
        launch()
        for index, (got, wanted) in enumerate(zip(self.outputs, self.expected, strict=True)):
            error = ((got.float() - wanted).norm() / wanted.norm()).item()
            if not error < (FP8_TOLERANCE if got.dtype == torch.float8_e4m3fn else self.tolerance):
                return f"is WRONG: relative error {error:.3g} in output {index}"
        return None


def blank(output):
    return float("nan") if output.is_floating_point() else -1


def normal(dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(getattr(torch, dtype))


def empty_outputs(row, first):
    """A tensor for each of the program's parameters from `first` on."""
    params = row.program("tilecore", row.configs[0]).params[first:]
    return [torch.empty(param.dims, dtype=getattr(torch, param.dtype)) for param in params]
