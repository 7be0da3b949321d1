"""Signatures written by hand, so that the checker is tested without a compiler."""

from unittest import mock

from tilecore.backend import Signature
from tilecore.ir import Buffer, DType, FrozenMap, Scope, Var, build
from tilecore_native import calling
from tilecore_native.binding import Binder


def size(name, dtype="int32"):
    return Var(name, DType(dtype))


def tensor(name, shape, dtype="float32", strides=None):
    return Buffer(name, build.shape_of(shape), DType(dtype), Scope.GLOBAL, strides and build.shape_of(strides))


def signature(*params, outputs=(), scratch=(), alignments=(), unused=(), written=()):
    used = tuple(p for p in params if isinstance(p, Buffer) and p not in unused)
    written = (*written, *(params[index] for index in outputs))
    return Signature("main", params, tuple(outputs), tuple(scratch), FrozenMap(alignments), used, written)


def went_native(kernel, *args):
    """Call a kernel until it has had every chance of a native launcher. Did the last call pass Python's checker by?"""
    for _ in range(calling.CALLS_BEFORE_NATIVE):
        kernel(*args)
    with mock.patch.object(Binder, "__call__", autospec=True, side_effect=Binder.__call__) as checker:
        kernel(*args)
    return not checker.called
