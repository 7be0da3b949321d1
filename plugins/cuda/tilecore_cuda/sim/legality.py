"""The rules of the PTX manual and the driver that can be checked before a kernel runs.

Breaking one is a compile error or a failed launch on a GPU, or is undefined there. The rules that depend on run-time
values are checked by each instruction as it runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tilecore import ir
from tilecore.errors import CheckError
from tilecore.ir import WARP, Address, Launch, Scope, Stmt, visit
from tilecore_cuda import isa
from tilecore_cuda.chip import LARGEST_CLUSTER, MOST_THREADS, Chip

#: Whether a rule is kept, and the rule.
_Rule = tuple[bool, str]

_WORDS = ("int32", "uint32", "int64", "uint64")
_HALVES = ("float16", "bfloat16")
#: The element types that `cp.reduce.async.bulk.tensor` takes for each operation.
_BULK_REDUCTIONS = {
    "add": ("int32", "uint32", "uint64", "float32", *_HALVES),
    **dict.fromkeys(("min", "max"), (*_WORDS, *_HALVES)),
    **dict.fromkeys(("bit_and", "bit_or", "bit_xor"), _WORDS),
}


def check_legality(launch: Launch, chip: Chip) -> None:
    """Raise `CheckError` at the first statement that breaks a rule."""
    found = [(rule, launch.loc) for rule in _launch_rules(launch, chip)]
    found += [(rule, stmt.loc) for stmt in visit.walk(launch.body) for rule in _rules(stmt, launch)]
    for (is_kept, rule), loc in found:
        if not is_kept:
            raise CheckError(f"illegal on the hardware: {rule}", loc or launch.loc)


def _launch_rules(launch: Launch, chip: Chip) -> Iterator[_Rule]:
    yield launch.threads <= MOST_THREADS, f"a block has at most {MOST_THREADS} threads"
    yield launch.shared_bytes <= chip.shared_bytes, f"a block has at most {chip.shared_bytes} bytes of shared memory"
    yield math.prod(launch.cluster) <= LARGEST_CLUSTER, f"a cluster has at most {LARGEST_CLUSTER} blocks"


def _lies_in(scope: Scope, *places: Address) -> _Rule:
    names = ", ".join(f"`{place.buffer.name}`" for place in places)
    return all(place.buffer.scope is scope for place in places), f"this instruction needs {names} to be {scope.value}"


def _rules(stmt: Stmt, launch: Launch) -> Iterator[_Rule]:
    match stmt:
        case ir.Shuffle(width=width):
            yield 0 < width <= WARP and WARP % width == 0, f"a shuffle's width divides {WARP}, unlike {width}"
        case ir.Sync(count=int(count)) | ir.Arrive(count=count) | isa.NamedArrive(count=count):
            most = -(-launch.threads // WARP) * WARP
            yield 0 < count <= most, f"a barrier of this block counts from 1 to {most} threads, not {count}"
        case ir.Wait(pending=pending) | isa.WaitUntilStored(pending):
            yield pending >= 0, f"a wait cannot leave {pending} groups pending"
        case isa.CpAsync(dst, src, nbytes):
            yield nbytes in (4, 8, 16), f"cp.async copies 4, 8 or 16 bytes, not {nbytes}"
            yield from (_lies_in(Scope.SHARED, dst), _lies_in(Scope.GLOBAL, src))
        case isa.MatrixMove(_, registers, row, count):
            yield count in (1, 2, 4), f"ldmatrix and stmatrix move 1, 2 or 4 matrices, not {count}"
            yield from (_lies_in(Scope.SHARED, row), _lies_in(Scope.LOCAL, registers))
        case isa.AtomicAddVector(dst, src, count):
            fits = dst.buffer.dtype in ("float32", *_HALVES) and count * dst.buffer.dtype.bytes in (4, 8, 16)
            yield fits, f"no instruction adds {count} {dst.buffer.dtype} values at once"
            yield from (_lies_in(Scope.GLOBAL, dst), _lies_in(Scope.LOCAL, src))
        case isa.Mma(acc, a, b):
            yield _lies_in(Scope.LOCAL, acc, a, b)
        case isa.Wgmma():
            yield from _wgmma_rules(stmt)
        case isa.TmaLoad(spec, coordinates, shared) | isa.TmaStore(spec, coordinates, shared):
            yield from _descriptor_rules(spec, len(coordinates))
            yield _lies_in(Scope.SHARED, shared)
            if isinstance(stmt, isa.TmaStore) and stmt.combine:
                dtype = spec.tensor.dtype
                yield dtype in _BULK_REDUCTIONS.get(stmt.combine, ()), f"TMA cannot combine {dtype} by {stmt.combine}"
        case isa.BarrierOp(barrier):
            yield _lies_in(Scope.SHARED, barrier)
        case isa.SetMaxRegisters(count):
            yield count in range(24, 257, 8), f"setmaxnreg takes a multiple of 8 from 24 to 256, not {count}"


def _wgmma_rules(stmt: isa.Wgmma) -> Iterator[_Rule]:
    step = 16 if stmt.acc.buffer.dtype.is_integer and stmt.n > 32 else 8
    yield 0 < stmt.n <= 256 and stmt.n % step == 0, f"no wgmma into {stmt.acc.buffer.dtype} has {stmt.n} columns"
    for operand in (stmt.a, stmt.b):
        if isinstance(operand, isa.MatrixDescriptor):
            offsets, dtype = (operand.leading, operand.stride), operand.start.buffer.dtype
            fit = all(offset in range(0, 1 << 18, 16) for offset in offsets)
            yield fit, f"a matrix descriptor's offsets are multiples of 16 below 2^18, unlike {offsets}"
            yield dtype.bits == 16 or not operand.transposed, f"wgmma cannot transpose {dtype}"
            yield _lies_in(Scope.SHARED, operand.start)


def _descriptor_rules(spec: isa.TensorMap, coordinates: int) -> Iterator[_Rule]:
    rank, row = len(spec.box), spec.box[0] * spec.tensor.dtype.bytes
    has_rank = rank <= 5 and coordinates == len(spec.shape) == len(spec.strides) + 1 == rank
    yield has_rank, "a TMA descriptor has up to five axes, and each has an extent, a stride and a coordinate"
    fits = all(0 < side <= 256 for side in spec.box) and row % 16 == 0
    fits &= spec.swizzle == 0 or (spec.swizzle == row and row in (32, 64, 128))
    yield fits, f"no TMA descriptor of `{spec.tensor.name}` has a box of {spec.box} and a swizzle of {spec.swizzle}"
