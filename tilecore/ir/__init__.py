"""The intermediate representation: frozen values, with `build` to make them and `visit` to traverse them."""

from tilecore.errors import Loc, ParseError
from tilecore.ir import build, dtypes, printer, visit
from tilecore.ir.combining import Combiner, ReduceBy, ScanBy
from tilecore.ir.composites import Im2col, SparseGemm, Transpose
from tilecore.ir.dtypes import DType
from tilecore.ir.expr import Address, Buffer, Const, Expr, Load, Memory, Node, Op, Region, Scope, Var, int_of, static
from tilecore.ir.kernel import BlockOrder, Decision, FrozenMap, History, Kernel, Launch, Note, Schedule
from tilecore.ir.layout import Digit, Layout, Swizzle
from tilecore.ir.lines import LineComposite
from tilecore.ir.numpy_ops import NumpyOp
from tilecore.ir.precision import PreciseGemm
from tilecore.ir.reductions import ArgReduce, RaggedReduce, RaggedScan
from tilecore.ir.schedule import Async, Channel, Commit, Handover, Produce, Receive, Release, Wait
from tilecore.ir.sorting import Sort, TopK
from tilecore.ir.stmt import (
    BINDING,
    WARP,
    Alloc,
    Arrive,
    Assert,
    Assume,
    Atomic,
    Body,
    CallExtern,
    CompareAndSwap,
    Effect,
    For,
    If,
    Inert,
    Jump,
    Let,
    Level,
    LoopKind,
    MakeTensor,
    Mode,
    Move,
    Plain,
    Print,
    Shuffle,
    Stmt,
    Store,
    Sync,
    SyncWarp,
    Threads,
    Timing,
    Vote,
    While,
    reads,
    writes,
)
from tilecore.ir.tiles import Composite, Copy, Fill, Gemm, Parallel, Reduce, Scan, TileOp, WarpPolicy

__all__ = [
    "BINDING", "WARP", "Address", "Alloc", "ArgReduce", "Arrive", "Assert", "Assume", "Async", "Atomic", "BlockOrder",
    "Body", "Buffer", "CallExtern", "Channel", "Combiner", "Commit", "CompareAndSwap", "Composite", "Const", "Copy",
    "DType", "Decision", "Digit", "Effect", "Expr", "Fill", "For", "FrozenMap", "Gemm", "Handover", "History", "If",
    "Im2col", "Inert", "Jump", "Kernel", "Launch", "Layout", "Let", "Level", "LineComposite", "Load", "Loc", "LoopKind",
    "MakeTensor", "Memory", "Mode", "Move", "Node", "Note", "NumpyOp", "Op", "Parallel", "ParseError", "Plain",
    "PreciseGemm", "Print", "Produce", "RaggedReduce", "RaggedScan", "Receive", "Reduce", "ReduceBy", "Region",
    "Release", "Scan", "ScanBy", "Schedule", "Scope", "Shuffle", "Sort", "SparseGemm", "Stmt", "Store", "Swizzle",
    "Sync", "SyncWarp", "Threads", "TileOp", "Timing", "TopK", "Transpose", "Var", "Vote", "Wait", "WarpPolicy",
    "While", "build", "dtypes", "int_of", "parse", "printer", "reads", "static", "visit", "writes",
]  # fmt: skip


def parse(text: str, file: str = "<text>") -> Kernel:
    """The kernel that `printer.show` printed, or that someone wrote in that form. `file` names the text in errors.

    Text that is malformed, or whose IR is invalid, is a `ParseError` with a line and a column.
    """
    from tilecore.ir.parser import parse

    return parse(text, file)
