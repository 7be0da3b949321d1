"""The intermediate representation: frozen values, with `build` to make them and `visit` to traverse them."""

from tilecore.errors import Loc, ParseError
from tilecore.ir import build, dtypes, printer, visit
from tilecore.ir.composites import Im2col, SparseGemm, Transpose
from tilecore.ir.dtypes import DType
from tilecore.ir.expr import Address, Buffer, Const, Expr, Load, Memory, Node, Op, Region, Scope, Var, int_of, static
from tilecore.ir.kernel import BlockOrder, Decision, FrozenMap, History, Kernel, Launch, Note, Schedule
from tilecore.ir.layout import Digit, Layout, Swizzle
from tilecore.ir.numpy_ops import NumpyOp
from tilecore.ir.precision import PreciseGemm
from tilecore.ir.schedule import Async, Channel, Commit, Handover, Produce, Receive, Release, Wait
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
    "BINDING", "WARP", "Address", "Alloc", "Arrive", "Assert", "Assume", "Async", "Atomic", "BlockOrder", "Body",
    "Buffer", "CallExtern", "Channel", "Commit", "Composite", "Const", "Copy", "DType", "Decision", "Digit", "Effect",
    "Expr", "Fill", "For", "FrozenMap", "Gemm", "Handover", "History", "If", "Im2col", "Inert", "Jump", "Kernel",
    "Launch", "Layout", "Let", "Level", "Load", "Loc", "LoopKind", "MakeTensor", "Memory", "Mode", "Move", "Node",
    "Note", "NumpyOp", "Op", "Parallel", "ParseError", "Plain", "PreciseGemm", "Print", "Produce", "Receive", "Reduce",
    "Region", "Release", "Scan", "Schedule", "Scope", "Shuffle", "SparseGemm", "Stmt", "Store", "Swizzle", "Sync",
    "SyncWarp", "Threads", "TileOp", "Timing", "Transpose", "Var", "Vote", "Wait", "WarpPolicy", "While", "build",
    "dtypes", "int_of", "parse", "printer", "reads", "static", "visit", "writes",
]  # fmt: skip


def parse(text: str, file: str = "<text>") -> Kernel:
    """The kernel that `printer.show` printed, or that someone wrote in that form. `file` names the text in errors.

    Text that is malformed, or whose IR is invalid, is a `ParseError` with a line and a column.
    """
    from tilecore.ir.parser import parse

    return parse(text, file)
