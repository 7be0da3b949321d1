"""The floating-point operations that the chip lacks, written in those that it has.

It has sums, products, quotients, `abs`, `sqrt`, `exp` and `log`, comparisons and selection. Its own maximum and
minimum do not ignore NaN. One definition serves both units: the vector unit's code is made from it, and the
generator prints it as a function for the scalar unit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import attrs

from tilecore.ir import Const, Expr, Op, build
from tilecore.ir.dtypes import BOOL, FLOAT32, INT32

NATIVE = ("add", "sub", "mul", "div", "neg", "abs", "sqrt", "exp", "log", "eq", "lt", "le")
_WHOLE = 2.0**23  # from here on, every float32 is a whole number
_LARGEST_ANGLE = 2.0**24
#: Pi as a sum of numbers so short that their products with a count of turns are exact.
_PI_PARTS = (3.140625, 9.675025939941406e-4, 1.509906724095345e-7, 5.126565838509123e-12)


@attrs.frozen(eq=False)
class Real:
    """A float32 expression with Python's operators."""

    expr: Expr

    def apply(self, name: str, *others: Real | float) -> Real:
        return Real(build.op(name, self.expr, *map(_value, others)))

    def __add__(self, other: Real | float) -> Real:
        return self.apply("add", other)

    def __sub__(self, other: Real | float) -> Real:
        return self.apply("sub", other)

    def __mul__(self, other: Real | float) -> Real:
        return self.apply("mul", other)

    def __truediv__(self, other: Real | float) -> Real:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Real:
        return Real(build.op("div", other, self.expr))

    def __neg__(self) -> Real:
        return self.apply("neg")

    def __abs__(self) -> Real:
        return self.apply("abs")

    def __lt__(self, other: Real | float) -> Expr:
        return build.lt(self.expr, _value(other))

    def __gt__(self, other: Real | float) -> Expr:
        return build.lt(_value(other), self.expr)

    def equals(self, other: Real | float) -> Expr:
        return build.eq(self.expr, _value(other))

    @property
    def is_number(self) -> Expr:
        return self.equals(self)


def _value(operand: Real | float) -> Expr:
    return operand.expr if isinstance(operand, Real) else build.const(float(operand), FLOAT32)


def _where(condition: Expr, if_true: Real | float, if_false: Real | float) -> Real:
    return Real(build.select(condition, _value(if_true), _value(if_false)))


def _series(x: Real, coefficients: Sequence[float]) -> Real:
    """The polynomial, from its constant term up."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _odd(x: Real, of_size: Real) -> Real:
    """An odd function of `x`, given its value at `abs(x)`."""
    return _where(x > 0, of_size, _where(x < 0, -of_size, x))


def _extreme(beats: Callable[[Real, Real], Expr], keeps_nan: bool) -> Callable[[Real, Real], Real]:
    def choose(a: Real, b: Real) -> Real:
        if isinstance(b.expr, Const):
            a, b = b, a
        if keeps_nan:
            return _where(b.is_number, _where(beats(b, a), b, a), b)
        return _where(a.is_number, _where(beats(b, a), b, a), b)

    return choose


def _round(x: Real) -> Real:
    return _where(abs(x) < _WHOLE, _odd(x, abs(x) + _WHOLE - _WHOLE), x)


def _floor(x: Real) -> Real:
    return _where(x < _round(x), _round(x) - 1, _round(x))


def _expm1(x: Real) -> Real:
    return _where(abs(x) < 0.5, x * _series(x, [1 / math.factorial(n) for n in range(1, 10)]), x.apply("exp") - 1)


def _log1p(x: Real) -> Real:
    near = x + 1  # the quotient below undoes this sum's rounding
    corrected = near.apply("log") * (x / (near - 1))
    return _where(build.op("or", near.equals(1), x.equals(math.inf)), x, corrected)


def _tanh(x: Real) -> Real:
    fall = _expm1(abs(x) * -2)
    return _odd(x, -fall / (fall + 2))


def _hyperbolic(x: Real, sign: int) -> Real:
    root = (abs(x) * 0.5).apply("exp")  # so that nothing overflows before the result does
    return root * 0.5 * root + 0.5 * sign / (root * root)


def _sinh(x: Real) -> Real:
    small = x * _series(x * x, [1 / math.factorial(n) for n in range(1, 12, 2)])
    return _where(abs(x) < 1, small, _odd(x, _hyperbolic(x, -1)))


def _is_even(whole: Real) -> Expr:
    return _round(whole * 0.5).equals(whole * 0.5)


def _sine(x: Real, shift: float) -> Real:
    """The sine of `x + shift * pi`. Whole multiples of pi come off in two counts, each short enough to be exact."""
    many = _round(x * (1 / math.pi / 4096)) * 4096
    near = x - many * _PI_PARTS[0] - many * _PI_PARTS[1] - many * _PI_PARTS[2]
    few, rest = _round(near * (1 / math.pi) + shift), x
    for part in _PI_PARTS:
        rest = rest - many * part - (few - shift) * part
    value = rest * _series(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    return _where(abs(x) > _LARGEST_ANGLE, math.nan, _where(_is_even(few), value, -value))


def _atan(x: Real) -> Real:
    steep = abs(x) > 1
    slope = _where(steep, 1 / abs(x), abs(x))
    half = slope / ((slope * slope + 1).apply("sqrt") + 1)  # the tangent of half the angle
    angle = half * _series(half * half, [2 * (-1) ** n / (2 * n + 1) for n in range(9)])
    return _odd(x, _where(steep, -angle + math.pi / 2, angle))


def _is_negative(x: Real) -> Expr:
    return build.op("or", x < 0, 1 / x < 0)


def _atan2(y: Real, x: Real) -> Real:
    level = _where(y.equals(0), 0, math.pi / 4)
    angle = _where(abs(x).equals(abs(y)), level, _atan(abs(y / x)))
    return _signed(_where(_is_negative(x), -angle + math.pi, angle), y)


def _signed(size: Real, sign: Real) -> Real:
    return _where(_is_negative(sign), -size, size)


def _copysign(size: Real, sign: Real) -> Real:
    return _where(build.lt(build.bitcast(sign.expr, INT32), 0), -abs(size), abs(size))


def _erf(x: Real) -> Real:
    scale = 2 / math.sqrt(math.pi)
    small = x * _series(x * x, [scale * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(11)])
    t = 1 / (abs(x) * 0.3275911 + 1)  # Abramowitz and Stegun, 7.1.26
    tail = t * _series(t, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
    return _where(abs(x) < 1, small, _odd(x, -(tail * (-(x * x)).apply("exp")) + 1))


def _pow(x: Real, y: Real) -> Real:
    size = _where(abs(x).equals(1), 1, (abs(x).apply("log") * y).apply("exp"))
    has_no_root = build.all_of([x < 0, x > -math.inf])
    value = _where(
        _round(y).equals(y), _where(_is_even(y), size, _signed(size, x)), _where(has_no_root, math.nan, size)
    )
    return _where(y.equals(0), 1, value)


_DEFINITIONS: dict[str, Callable[..., Real | Expr]] = {
    "max": _extreme(Real.__gt__, False),
    "min": _extreme(Real.__lt__, False),
    "nan_max": _extreme(Real.__gt__, True),
    "nan_min": _extreme(Real.__lt__, True),
    "ne": lambda a, b: build.negate(a.equals(b)),
    "isnan": lambda x: build.negate(x.is_number),
    "isinf": lambda x: abs(x).equals(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    "copysign": _copysign,
    "round": _round,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": lambda x: _odd(x, _floor(abs(x))),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "exp2": lambda x: (x * math.log(2)).apply("exp"),
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "expm1": _expm1,
    "log1p": _log1p,
    "tanh": _tanh,
    "sinh": _sinh,
    "cosh": lambda x: _hyperbolic(x, 1),
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
    "tan": lambda x: _sine(x, 0) / _sine(x, 0.5),
    "atan": _atan,
    "asin": lambda x: _atan(x / ((-x + 1) * (x + 1)).apply("sqrt")),
    "acos": lambda x: _atan(((-x + 1) / (x + 1)).apply("sqrt")) * 2,
    "atan2": _atan2,
    "erf": _erf,
    "pow": _pow,
}


def native_name(op: Op) -> str:
    """Nothing fuses or regroups here, so an `ieee_` form is its plain one."""
    return op.name.removeprefix("ieee_")


def is_arithmetic(op: Op) -> bool:
    """Whether an operation computes with floats, rather than choosing or converting them."""
    return op.args[0].dtype.is_float and op.name not in ("cast", "bitcast")


def is_available(op: Op) -> bool:
    return not is_arithmetic(op) or native_name(op) in NATIVE or op.name in _DEFINITIONS


def needs_vector_unit(op: Op) -> bool:
    """Whether scalar code may need the vector unit for an operation."""
    return is_arithmetic(op) and native_name(op) not in ("add", "sub", "mul", "div", "neg", "abs", "eq", "lt", "le")


def define(op: Op) -> Expr:
    """An arithmetic operation as native ones on float32, rounded once to its own type."""
    args = [Real(build.cast(arg, FLOAT32)) for arg in op.args]
    name = native_name(op)
    result = args[0].apply(name, *args[1:]) if name in NATIVE else _DEFINITIONS[name](*args)
    value = result.expr if isinstance(result, Real) else result
    return value if op.dtype == BOOL else build.cast(value, op.dtype)
