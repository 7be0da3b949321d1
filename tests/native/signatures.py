"""Signatures written by hand, so that the checker is tested without a compiler."""

from tilecore.backend import Signature
from tilecore.ir import Buffer, DType, FrozenMap, Scope, Var, build


def size(name, dtype="int32"):
    return Var(name, DType(dtype))


def tensor(name, shape, dtype="float32", strides=None):
    return Buffer(name, build.shape_of(shape), DType(dtype), Scope.GLOBAL, strides and build.shape_of(strides))


def signature(*params, outputs=(), scratch=(), alignments=(), unused=(), written=()):
    used = tuple(p for p in params if isinstance(p, Buffer) and p not in unused)
    written = (*written, *(params[index] for index in outputs))
    return Signature("main", params, tuple(outputs), tuple(scratch), FrozenMap(alignments), used, written)
