"""Running one program on one target, and comparing what it leaves with what the interpreter left."""

import contextlib
import functools
import hashlib
import linecache
import math
import re
import traceback
import zlib
from unittest import mock

import attrs
import numpy as np

import tilecore
from tilecore import ir
from tilecore.errors import CheckError, UnsupportedError
from tilecore.ir import semantics
from tilecore.options import declared_options

SENTINEL = 0x5A
MARGIN = 256  # bytes of sentinel on each side of every tensor

#: Passes that only make a kernel faster, and so can be left out.
OPTIONAL_PASSES = ("simplify", "vectorize")
#: Options that switch an optimisation, whatever the spelling of their keys.
_SWITCH = re.compile(r"\.disable_(?!thread_storage_sync|data_race_check)|aggressive|enable_fast_math")


@attrs.frozen
class Setup:
    """A target, the options to turn over, and the passes to leave out."""

    target: str
    switched: tuple = ()
    without: tuple = ()

    def options(self):
        configs = {key: not declared_options()[key].default for key in self.switched}
        if self.target.partition(":")[0] == "cuda":
            configs["tilecore.cuda.watchdog"] = True
        pipeline = functools.reduce(tilecore.Pipeline.without, self.without, tilecore.Pipeline.default(self.target))
        return {"target": self.target, "pass_configs": configs, "pipeline": pipeline}


@functools.cache
def _optimisations(target):
    switches = [key for key, option in declared_options().items() if _SWITCH.search(key) and not option.default]
    return sorted(switches), [name for name in tilecore.Pipeline.default(target).names if name in OPTIONAL_PASSES]


def varied(random, target):
    """A setup with about a quarter of the target's optimisations turned over."""
    return Setup(target, *(tuple(name for name in names if random.random() < 0.25) for names in _optimisations(target)))


@attrs.frozen
class Verdict:
    """`kind` is "agrees", "unsupported" (by the target, which says so), or a kind of failure."""

    kind: str
    detail: str = ""
    #: What the compiler said that it did, without names or numbers.
    choices: frozenset = attrs.field(default=frozenset(), eq=False)

    @property
    def failed(self):
        return self.kind not in ("agrees", "unsupported")

    @property
    def cause(self):
        """What failures that are probably one fault have in common."""
        summary = self.detail.partition("\n")[0] if self.kind != "mismatch" else ""
        return f"{self.kind}: {re.sub(r'[a-zA-Z_]*[0-9]+', '#', summary)[:90]}"


@functools.lru_cache(maxsize=2)
def load(source):
    """The names that a program defines."""
    filename = f"<program {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    names = {"__name__": "program"}
    exec(compile(source, filename, "exec"), names)
    return names


class _Tensor:
    """A parameter's bytes, between sentinels. Its contents depend on its name alone."""

    def __init__(self, param, program):
        def numbers(exprs):
            return [int(semantics.evaluate(e, {v: program["VALUES"][v.name] for v in e.free})) for e in exprs]

        self.name, self.dtype = param.name, semantics.numpy_dtype(param.dtype)
        self.shape, self.strides = numbers(param.shape), numbers(ir.build.strides_of(param))
        count = 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        self.bytes = np.full(count * self.dtype.itemsize + 3 * MARGIN, SENTINEL, np.uint8)
        self.bytes = self.bytes[-self.bytes.ctypes.data % MARGIN :][: len(self.bytes) - MARGIN]
        low, high = program["RANGES"].get(self.name, (0, 4))
        self.on_host()[...] = np.random.default_rng(zlib.crc32(self.name.encode())).integers(low, high + 1, self.shape)

    def on_host(self):
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, self.bytes, MARGIN, strides)

    def on_gpu(self):
        import torch

        self.device_bytes = torch.from_numpy(self.bytes).cuda()
        return self.device_bytes[MARGIN:].view(getattr(torch, self.dtype.name)).as_strided(self.shape, self.strides)

    def difference(self, expected):
        got, want = self.on_host().astype(np.float64), expected.on_host().astype(np.float64)
        if (wrong := np.argwhere(got != want)).size:
            first = tuple(wrong[0])
            return (
                f"{len(wrong)} of {got.size} elements of {self.name} differ, from {wrong[0].tolist()} to "
                f"{wrong[-1].tolist()}: the first is {got[first]}, where the interpreter has {want[first]}"
            )
        self.on_host()[...] = expected.on_host()  # zeros may differ in sign
        return None if np.array_equal(self.bytes, expected.bytes) else f"bytes around {self.name} were overwritten"


@functools.lru_cache(maxsize=1)
def build(source, setup):
    return tilecore.compile(load(source)["main"], **setup.options())


def choices(kernel):
    clauses = (
        re.split(r"[;,]|(?<!`):", re.sub(r"(`\w+`(, )?)+", "`_`", str(note).partition(": ")[2]))[0]
        for note in kernel.report.notes
    )
    return frozenset(re.sub(r"\d+", "N", clause.partition(" (")[0]) for clause in clauses)


def _few_resident_blocks():
    """So few that the loops of a persistent grid go round, however small it is. They make whole clusters."""
    name = "tilecore_cuda.runtime.function.Function._count_resident"
    return mock.patch(name, lambda function, device: max(math.prod(function._cluster), 2))


def run(source, setup):
    """The tensors as the program leaves them."""
    program, on_gpu = load(source), setup.target.partition(":")[0] == "cuda"
    kernel, tensors, args = build(source, setup), [], []
    for param in kernel.signature.params:
        if isinstance(param, ir.Var):
            args.append(program["VALUES"][param.name])
        else:
            tensors.append(_Tensor(param, program))
            args.append(tensors[-1].on_gpu() if on_gpu else tensors[-1].on_host())
    with _few_resident_blocks() if on_gpu else contextlib.nullcontext():
        kernel(*args)
    for tensor in tensors if on_gpu else ():
        tensor.bytes[:] = tensor.device_bytes.cpu().numpy()
    return tensors


@functools.lru_cache(maxsize=1)
def reference(source):
    return run(source, Setup("interp"))


def _describe(error):
    return f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error, limit=-6))}"


def judge(source, setup):
    try:
        expected = reference(source)
    except Exception as error:
        return Verdict("not interpreted", _describe(error))
    try:
        tensors = run(source, setup)
    except UnsupportedError as error:
        return Verdict("unsupported", str(error))
    except CheckError as error:
        return Verdict("check", str(error))
    except Exception as error:
        return Verdict("refused" if isinstance(error, tilecore.TileError) else "internal error", _describe(error))
    differences = [found for got, want in zip(tensors, expected, strict=True) if (found := got.difference(want))]
    return Verdict("mismatch" if differences else "agrees", "\n".join(differences), choices(build(source, setup)))


def reproducer(source, setup, verdict):
    """A module that `python -m tests.fuzz FILE` runs again."""
    lines = f"{verdict.kind}: {verdict.detail}".partition("\n\nTraceback")[0].splitlines()[:12]
    return "".join(f"# {line}\n" for line in lines) + f"{source.rstrip()}\n\n\nSETUP = {attrs.astuple(setup)}\n"
