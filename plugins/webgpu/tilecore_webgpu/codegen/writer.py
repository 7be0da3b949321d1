"""Expressions and accesses to memory.

WGSL's `select` evaluates both operands, and nothing traps: an index outside an array reaches some element of it, or
none. So a guarded load needs no branch, and any part of an expression may be named ahead of its statement.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilecore.context import FAST_MATH, PassContext
from tilecore.errors import UnsupportedError
from tilecore.ir import Buffer, Const, DType, Expr, Launch, Load, Op, Scope, Var, build, static, visit
from tilecore.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64, HANDLE, INT32, UINT32
from tilecore.ir.linear import Linear
from tilecore.ir.ops import OPS
from tilecore_passes.analysis.addresses import span
from tilecore_passes.printing import Code, Names, Printer, call, infix
from tilecore_passes.rewriting.rounding import integer_to_odd
from tilecore_webgpu import options
from tilecore_webgpu.codegen import scalars
from tilecore_webgpu.codegen.arrays import Array, Arrays
from tilecore_webgpu.codegen.scalars import ZERO, is_encoded, unsigned

#: A longer expression gets a name. That bounds the text of shared operands, and the nesting that WGSL must parse.
_LONGEST = 100


def divided(index: Expr, by: int) -> tuple[Expr, Expr]:
    """The quotient and remainder by a power of two. Whole terms divide now, so a driver sees constant offsets."""
    if by == 1:
        return index, build.ZERO
    linear = Linear.of(index)
    may_wrap = any(
        isinstance(term, Op) and term.name == "cast" and term.args[0].dtype.bits == 64 for term in linear.terms
    )
    whole, rest = linear.split(lambda _, factor: factor % by == 0 and not may_wrap)
    carried, low = divmod(rest.constant, by)
    tail = rest.plus(low - rest.constant).expr()
    quotient = (whole // by) + Linear.of(build.op("shr", tail, by.bit_length() - 1))
    return quotient.plus(carried).expr(), build.op("bit_and", tail, by - 1)


class Writer(Printer):
    language = "wgsl"

    def __init__(self, launch: Launch, ctx: PassContext) -> None:
        super().__init__(Names(), depth=1)
        self.launch, self.ctx, self.loc = launch, ctx, launch.loc
        #: Whether the driver must be kept from rewriting the present statement's floats.
        self.is_strict = not ctx[FAST_MATH]
        self.arrays = Arrays(launch, self.names, ctx)
        self.features = {place.array.feature for place in self.arrays.places.values()} - {""}
        #: The names whose values are known, as an unrolled loop's counter is, and the text of the others.
        self.constants: dict[Var, Expr] = {}
        self.bound: dict[Var, Code] = {}
        #: The text of the present statement's expressions.
        self.printed: dict[Expr, Code] = {}

    def uses(self, feature: str) -> bool:
        """Whether the adapter has a feature. If so, the shader now depends on it."""
        if options.has(self.ctx, feature):
            self.features.add(feature)
        return feature in self.features

    def type_name(self, dtype: DType) -> str:
        if dtype == HANDLE:
            raise UnsupportedError("WebGPU has no addresses: a pointer can only be given to T.make_tensor", self.loc)
        for feature in (options.INT64, options.FLOAT64)[: 1 + dtype.is_float] if dtype.bits == 64 else ():
            if not self.uses(feature):
                raise UnsupportedError(
                    f"{dtype} needs the feature {feature!r}, which {self.ctx.target} lacks", self.loc
                )
        return scalars.type_name(dtype)

    def define(self, name: str, dtype: DType, value: Code) -> None:
        self.type_name(dtype)
        self.line(f"let {name} = {value};")

    def declare(self, var: Var, value: Code) -> None:
        """Each time gives a fresh name, since an unrolled loop binds its variables again in one scope."""
        self.constants.pop(var, None)
        self.bound[var] = self.temporary(var.dtype, value, var.name)

    def named(self, value: Code, hint: str = "t") -> Code:
        if value.text.isidentifier():
            return value
        self.line(f"let {(name := self.names.fresh(hint))} = {value};")
        return Code(name)

    def folded(self, expr: Expr) -> Expr:
        """WGSL refuses constants that overflow or index out of range, so they are folded here, by the IR's rules."""
        if self.constants.keys().isdisjoint(expr.free):
            return expr
        if isinstance(expr, Var):
            return self.constants[expr]
        known = {var: self.constants[var] for var in expr.free if var in self.constants}
        if expr.size > 64:  # it may share operands many times over
            return visit.substitute(expr, known)
        return visit.with_operands(expr, tuple(map(self.folded, expr.operands)))

    def expr(self, expr: Expr) -> Code:
        return self._code(self.folded(expr))

    def _code(self, expr: Expr) -> Code:
        if expr not in self.printed:
            self.type_name(expr.dtype)
            match expr:
                case Const():
                    code = scalars.literal(expr, hides=self.is_strict)
                case Var():
                    code = self.bound[expr]
                case Load(buffer, indices):
                    code = self.load(buffer, indices)
                case _:
                    assert isinstance(expr, Op)
                    code = self._operation(expr)
            self.printed[expr] = self.named(code) if len(code.text) > _LONGEST else code
        return self.printed[expr]

    def _number(self, expr: Expr) -> Code:
        """A value to compute with: a narrow float is decoded."""
        if isinstance(expr, Const):
            self.type_name(expr.dtype)
            return scalars.literal(Const(expr.value, FLOAT32) if is_encoded(expr.dtype) else expr, hides=self.is_strict)
        return call(f"decode_{expr.dtype}", self._code(expr)) if is_encoded(expr.dtype) else self._code(expr)

    def _operation(self, op: Op) -> Code:
        name, args, source = op.name, op.args, op.args[-1].dtype
        wide = FLOAT32 if is_encoded(source) else source
        match name:
            case "select":
                return call("select", *map(self._code, reversed(args)))
            case "cast" if op.dtype == BFLOAT16 and source.is_integer and source.bits >= 32:
                return call(f"encode_{op.dtype}", self._code(integer_to_odd(args[0])))
            case "cast":
                value = scalars.cast(self._number(args[0]), wide, op.dtype)
                # A driver would turn a product with a converted bool into a choice, which loses NaN.
                is_hidden = self.is_strict and op.dtype.is_float and op.dtype != wide
                return (
                    self._hidden(value, op.dtype)
                    if is_hidden and not (source.is_float and is_encoded(op.dtype))
                    else value
                )
            case "bitcast":
                bits = scalars.to_bits(self._code(args[0]), source)
                if op.dtype.is_float and (self.is_strict or isinstance(args[0], Const)):
                    return (
                        infix(bits, "|", ZERO)
                        if is_encoded(op.dtype)
                        else call(f"hidden_{self.type_name(op.dtype)}", bits)
                    )
                return scalars.from_bits(bits, op.dtype)
            case "shl" | "shr":
                count = build.cast(args[1], UINT32)
                count = build.op("bit_and", count, max(source.bits, 32) - 1) if isinstance(count, Const) else count
                return scalars.integer_operation(name, [self._code(args[0]), self._code(count)], source)
            case "floordiv" | "floormod" | "truncdiv" | "truncmod" if static(args[1]) == 0:
                return self._code(args[0])  # the result is unspecified, and WGSL would refuse the text
            case "neg" | "abs" if is_encoded(source) and source != "float8_e8m0fnu":
                sign = 1 << source.bits - 1
                return infix(
                    self._code(args[0]), *(("^", unsigned(sign)) if name == "neg" else ("&", unsigned(sign - 1)))
                )
        if not source.is_float:
            return scalars.integer_operation(name, list(map(self._code, args)), source)
        if source == FLOAT64 and not OPS[name].exact and name != "rsqrt":
            raise UnsupportedError(f"WGSL has no {name} of float64; convert its operand to float32", self.loc)
        is_ieee = name.endswith(("div", "sqrt")) and self.uses(options.SOFTWARE)
        numbers = list(map(self._number, args))
        if self.is_strict:
            value = scalars.strict_operation(name, numbers, wide, is_ieee=is_ieee)
        else:
            value = scalars.float_operation(name, numbers, wide, is_fast=True, is_ieee=is_ieee)
        return call(f"encode_{op.dtype}", value) if is_encoded(op.dtype) else value

    def _hidden(self, value: Code, dtype: DType) -> Code:
        return infix(value, "|", ZERO) if is_encoded(dtype) else call(f"opaque_{self.type_name(dtype)}", value)

    # Memory

    def index(self, index: Expr, length: int | None) -> Code:
        """A constant outside its array, in code that never runs, would keep the shader from compiling."""
        if (number := static(index)) is not None:
            return Code(str(min(max(number, 0), (length or 1 << 31) - 1)))
        return self._code(index)

    def variable(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Code:
        """An element of a local buffer that is declared with its own type."""
        root, name = buffer.root, self.name(buffer.root)
        if not root.shape:
            return Code(name)
        return Code(f"{name}[{self.index(self.folded(build.cast(indices[0], INT32)), local_length(root))}]")

    def is_variable(self, buffer: Buffer) -> bool:
        return buffer.scope is Scope.LOCAL and buffer.root not in self.arrays.places

    def locate(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Array, Expr, Expr]:
        """An element's array, the number of its first word there, and its lowest bit in that word."""
        place, bits = self.arrays.places[buffer.root], buffer.dtype.bits
        start = divided(build.mul(place.start, max(8 * place.unit // bits, 1)), max(bits // (8 * place.unit), 1))[0]
        position = self.folded(build.add(build.cast(indices[0], INT32) if indices else 0, start))
        word, part = divided(build.mul(position, max(bits // 32, 1)), max(32 // bits, 1))
        return place.array, word, build.cast(build.mul(part, bits), UINT32)

    def cell(self, array: Array, word: Expr) -> tuple[str, Expr]:
        """The cell that holds a word, and which of its words that is."""
        number, part = divided(word, array.width)
        return f"{array.name}[{self.index(number, array.length)}]", part

    def _word(self, array: Array, word: Expr) -> str:
        cell, part = self.cell(array, word)
        if array.atomic:
            bits = scalars.bitcast(call("atomicLoad", f"&{cell}"), array.atomic, f"u{32 * array.width}")
            cell = f"halves({bits})" if array.width == 2 else bits.text
        return cell if array.width == 1 else f"{cell}[{self.index(part, array.width)}]"

    def load_words(self, array: Array, first: Expr, count: int) -> list[Code]:
        """Neighbouring words, of which the first is a multiple of their count."""
        if array.atomic or not 1 < array.width <= count:
            return [Code(self._word(array, build.add(first, step))) for step in range(count)]
        cells = [self.cell(array, build.add(first, step))[0] for step in range(0, count, array.width)]
        vectors = [self.named(Code(cell), "vector") for cell in cells]
        return [Code(f"{vector}.{axis}") for vector in vectors for axis in "xyzw"[: array.width]]

    def store_words(self, array: Array, first: Expr, words: Sequence[Code]) -> None:
        width = array.width if len(words) >= array.width else 1
        for step in range(0, len(words), width):
            word, own = build.add(first, step), words[step : step + width]
            if array.atomic:
                bits = scalars.bitcast(call("joined", *own) if width == 2 else own[0], f"u{32 * width}", array.atomic)
                self.line(f"atomicStore(&{self.cell(array, word)[0]}, {bits});")
            elif width == 1:
                self.line(f"{self._word(array, word)} = {own[0]};")
            else:
                self.line(f"{self.cell(array, word)[0]} = {call(f'vec{width}u', *own)};")

    def field(self, word: Code, shift: Expr, bits: int) -> Code:
        """Some bits of a word."""
        shifted = word if static(shift) == 0 else infix(word, ">>", self._code(shift))
        return shifted if static(shift) == 32 - bits else infix(shifted, "&", unsigned((1 << bits) - 1))

    def load(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Code:
        if self.is_variable(buffer):
            return self.variable(buffer, indices)
        (array, word, shift), dtype = self.locate(buffer, indices), buffer.dtype
        words = self.load_words(array, word, max(dtype.bits // 32, 1))
        return scalars.from_words([self.field(words[0], shift, dtype.bits)] if dtype.bits < 32 else words, dtype)

    def store(self, buffer: Buffer, indices: tuple[Expr, ...], value: Code) -> None:
        if self.is_variable(buffer):
            self.line(f"{self.variable(buffer, indices)} = {value};")
            return
        (array, word, shift), dtype = self.locate(buffer, indices), buffer.dtype
        if dtype.bits >= 32:
            if dtype.bits == 64:  # the first word's store must not change what the second's reads
                value, word = self.named(value), self.pinned(word)
            self.store_words(array, word, scalars.to_words(value, dtype))
            return
        cell = self.named(Code(f"&{self.cell(array, word)[0]}"), "cell")
        lowest = self.named(self._code(shift), "shift")
        bits = self.named(infix(scalars.to_bits(value, dtype), "<<", lowest), "bits")
        others = f"~({(1 << dtype.bits) - 1}u << {lowest})"
        if array.atomic:  # no bit passes through a value that neither the old element nor the new one has
            self.line(f"atomicAnd({cell}, {others} | {bits});")
            self.line(f"atomicOr({cell}, {bits});")
        else:
            self.line(f"*{cell} = (*{cell} & {others}) | {bits};")

    def pinned(self, index: Expr) -> Expr:
        """An index that keeps its value while memory changes."""
        if index.pure:
            return index
        self.declare(var := Var("index", index.dtype), self.expr(index))
        return var


def local_length(root: Buffer) -> int:
    """The elements that a local buffer spans."""
    return max(static(span(root)) or 0, 1)
