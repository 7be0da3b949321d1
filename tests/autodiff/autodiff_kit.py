"""Comparing a kernel's derived gradients with those that torch finds for a formula."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path

import attrs
import torch

import tilecore
from tilecore import ir
from tilecore.ir import visit
from tilecore_autodiff import differentiable

ROOT = Path(__file__).parents[2]
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
CASES = {}


def imported(folder, name):
    """A module of the examples or of the benchmarks."""
    sys.path.insert(0, str(ROOT / folder))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(ROOT / folder))


@attrs.frozen
class Case:
    """A program, whose last `outputs` parameters are returned, and a formula for its floating-point results.

    `inputs` are the arguments, where a shape stands for normal numbers. `fixed` names those with no gradient.
    """

    program: ir.Kernel
    formula: Callable
    outputs: int = 1
    inputs: dict = attrs.Factory(dict)
    fixed: tuple = ()
    tolerance: float = 0.0

    @property
    def out_idx(self):
        return list(range(len(self.program.params)))[len(self.program.params) - self.outputs :]

    def arguments(self):
        for param in self.program.params[: len(self.program.params) - self.outputs]:
            given = self.inputs.get(param.name)
            given = param.dims if given is None else given
            value = torch.randn(given) if isinstance(given, tuple) else given
            yield param, value.to(getattr(torch, param.dtype)) if isinstance(value, torch.Tensor) else value


def case(make):
    """Register a function that returns a `Case`."""
    CASES[make.__name__] = make
    return make


def listed(result):
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


def relative_error(got, wanted):
    wanted = wanted.double()
    return ((got.cpu().double() - wanted).norm() / wanted.norm().clamp(min=1e-30)).item()


def check(make, target):
    """The results and the gradients must be the formula's, in float64, to within the rounding of the kernel's types."""
    torch.manual_seed(0)
    case, device = make(), "cuda" if target.partition(":")[0] == "cuda" else "cpu"
    kernel = differentiable(tilecore.compile(case.program, case.out_idx, target))
    ours, theirs, leaves, written = [], [], {}, []
    for param, value in case.arguments():
        own, exact = value, value
        if isinstance(value, torch.Tensor):
            own, exact = value.to(device, copy=True), value.double() if value.is_floating_point() else value
            if value.is_floating_point() and param.name not in case.fixed:
                leaves[param.name] = own.requires_grad_(), exact.requires_grad_()
            if param.name in [each.name for each in kernel.signature.written] and value.is_floating_point():
                written.append(own := own.clone())
        ours.append(own)
        theirs.append(exact)
    results = [each for each in listed(kernel(*ours)) if each.is_floating_point()] + written
    expected = listed(case.formula(*theirs))
    types = [each.dtype for each in (*results, *(own for own, _ in leaves.values()))]
    has_gemm = any(visit.find(launch.body, ir.Gemm) for launch in case.program.launches)
    tolerance = max(case.tolerance, *(TOLERANCES[dtype] for dtype in types))
    tolerance = max(tolerance, 4e-3) if has_gemm and target.startswith("cuda") and tolerance > 1e-9 else tolerance
    for got, wanted in zip(results, expected, strict=True):
        assert relative_error(got.detach(), wanted.detach()) < tolerance
    incoming = [torch.randn(each.shape).to(each.dtype) for each in results]
    found = torch.autograd.grad(results, [own for own, _ in leaves.values()], [each.to(device) for each in incoming])
    wanted = torch.autograd.grad(
        expected, [exact for _, exact in leaves.values()], [each.double() for each in incoming]
    )
    errors = {name: relative_error(got, exact) for name, got, exact in zip(leaves, found, wanted, strict=True)}
    assert all(error < tolerance for error in errors.values()), errors
