"""The elementary functions of float32, without branches or tables, so that they vectorise.

Each brings its argument into a short interval, evaluates a minimax polynomial there, and undoes the reduction.
Every operation is rounded as written, so all processors give the same bits. `ERROR_BOUNDS` states the accuracy.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tilecore.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from tilecore_cpu.codegen.terms import Term, apply, fma, instruction, polynomial, where

#: The greatest error of each function, in units in the last place of the exact result, over all arguments.
ERROR_BOUNDS = {
    **dict.fromkeys(("exp", "exp2", "log", "erf"), 1.5),
    **dict.fromkeys(("log2", "log1p", "rsqrt", "sin", "cos", "cosh", "atan", "pow"), 2.0),
    **dict.fromkeys(("expm1", "log10", "sinh", "tanh", "atan2"), 3.0),
    **dict.fromkeys(("tan", "asin", "acos"), 4.0),
}

_EXP2 = (1.0, 0.6931472, 0.24022648, 0.055503596, 0.009618499, 0.001339097, 0.0001532931)  # on [-1/2, 1/2]
_EXP_TAIL = (0.49999997, 0.16666542, 0.041667428, 0.0083668735, 0.0013872194)  # (exp(r) - 1 - r) / r^2
_LOG_TAIL = (  # (log(1 + f) - f) / f^2
    -0.49999988, 0.33333325, -0.250016, 0.20002, -0.16608763, 0.14181219, -0.13244689, 0.12908499, -0.07622862,
)  # fmt: skip
# These four are polynomials in the argument's square.
_SIN_TAIL = (-0.16666655, 0.008332183, -0.00019516832)
_COS = (1.0, -0.5, 0.041666646, -0.0013887304, 2.4431201e-05)
_ATAN_TAIL = (-0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598)
_ERF_TAIL = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-05)
_LOG2_ERFC = (-0.0005102941, -1.6259751, -0.9207649, -0.14865157, 0.03145844, -0.004240953, 0.00026772486)  # on [1, 4]

# Adding one of these rounds to a whole number, and leaves that number in the low bits.
_ROUNDER, _ROUNDER64 = 1.5 * 2**23, 1.5 * 2**52
_LN2_HIGH = 0.693145751953125  # short enough that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_HALF_PI_LOW = 6.123233995736766e-17  # what float64 leaves of pi / 2
_ROOT_HALF = 0x3F3504F3


def scale_in_steps(x: Term, power: Term) -> Term:
    """`x * 2 ** power` for a whole power, by two factors, since one could not reach the subnormals."""
    whole = (power + _ROUNDER).viewed(INT32) - 0x4B400000
    half = whole >> 1
    return x * (half + 127 << 23).viewed(FLOAT32) * (whole - half + 127 << 23).viewed(FLOAT32)


def _scale(x: Term, power: Term) -> Term:
    return instruction("scale", FLOAT32, x, power)


def _with_sign(size: Term, sign: Term) -> Term:
    return apply("copysign", size, sign)


def _exp2(x: Term) -> Term:
    x = x.clamped(-160.0, 129.0)
    power = x + _ROUNDER - _ROUNDER
    return _scale(polynomial(x - power, _EXP2), power)


def _exp_parts(x: Term) -> tuple[Term, Term]:
    """`r` and `n` such that `exp(x) = exp(r) * 2 ** n`."""
    power = fma(x, math.log2(math.e), _ROUNDER) - _ROUNDER
    return fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x)), power


def _exp(x: Term, halved: bool = False) -> Term:
    rest, power = _exp_parts(x.clamped(-110.0, 90.0))
    return _scale(polynomial(rest, (1.0, 1.0, *_EXP_TAIL)), power - 1 if halved else power)


def _expm1(x: Term) -> Term:
    rest, power = _exp_parts(x.clamped(-30.0, 89.0))
    small = fma(rest * rest, polynomial(rest, _EXP_TAIL), rest)
    half = ((power + _ROUNDER).viewed(INT32) + 126 << 23).viewed(FLOAT32)
    return where(power.equals(0), _with_sign(small, x), fma(half, small, half - 0.5) * 2)


def _tanh(x: Term) -> Term:
    grown = _expm1(abs(x).clamped(high=10.0) * 2)
    return _with_sign(grown / (grown + 2), x)


def _sinh(x: Term) -> Term:
    grown = _expm1(abs(x))
    return _with_sign(where(abs(x) > 20, _exp(abs(x), halved=True), (grown + grown / (grown + 1)) * 0.5), x)


def _cosh(x: Term) -> Term:
    half = _exp(abs(x), halved=True)
    return half + 0.25 / half


def _log_parts(x: Term) -> tuple[Term, Term]:
    """`f` and `n` such that `x = (1 + f) * 2 ** n`, with `1 + f` within a factor of the root of two from one."""
    tiny = x < 2.0**-126
    bits = where(tiny, x * 2.0**24, x).viewed(INT32) - _ROOT_HALF
    power = (bits >> 23).to(FLOAT32)
    return ((bits & 0x7FFFFF) + _ROOT_HALF).viewed(FLOAT32) - 1, where(tiny, power - 24, power)


def _log_of(x: Term, finite: Term) -> Term:
    """A logarithm, given its value where `x` is positive and finite."""
    return where(x.equals(0), -math.inf, where(x > 0, where(x < math.inf, finite, x), math.nan))


def _natural_log(x: Term, correction: Term | float = 0.0) -> Term:
    f, power = _log_parts(x)
    tail = fma(f * f, polynomial(f, _LOG_TAIL), fma(power, _LN2_LOW, correction))
    return _log_of(x, fma(power, _LN2_HIGH, f + tail))


def _log_in(base: float) -> Callable[[Term], Term]:
    def log(x: Term) -> Term:
        f, power = _log_parts(x)
        fraction = fma(f, 1 / math.log(base), f * f * polynomial(f, _LOG_TAIL) * (1 / math.log(base)))
        return _log_of(x, fma(power, math.log(2, base), fraction))

    return log


def _log1p(x: Term) -> Term:
    rounded = x + 1
    return where(rounded.equals(1), x, _natural_log(rounded, (x - (rounded - 1)) / rounded))


def _circular(name: str) -> Callable[[Term], Term]:
    def function(x: Term) -> Term:
        wide = x.to(FLOAT64)
        shifted = fma(wide, 2 / math.pi, _ROUNDER64)
        turns, quadrant = shifted - _ROUNDER64, shifted.viewed(INT64).to(INT32) + int(name == "cos")
        rest = fma(turns, -_HALF_PI_LOW, fma(turns, -math.pi / 2, wide)).to(FLOAT32)
        square, odd = rest * rest, (quadrant & 1).equals(1)
        sine = _with_sign(fma(rest * square, polynomial(square, _SIN_TAIL), rest), rest)
        cosine = polynomial(square, _COS)
        value = where(odd, cosine, sine)
        value = value / where(odd, -sine, cosine) if name == "tan" else where((quadrant & 2).equals(2), -value, value)
        return instruction(f"libm_where:{name}", FLOAT32, abs(x) > 2.0**30, x, value)

    return function


def _small_atan(x: Term) -> Term:
    square = x * x
    return fma(x * square, polynomial(square, _ATAN_TAIL), x)


def _atan(x: Term) -> Term:
    steep = abs(x) > 1
    angle = _small_atan(where(steep, 1 / abs(x), abs(x)))
    return _with_sign(where(steep, math.pi / 2 - angle, angle), x)


def _atan2(y: Term, x: Term) -> Term:
    steep = abs(y) > abs(x)
    ratio = where(steep, abs(x), abs(y)) / where(steep, abs(y), abs(x))
    angle = _small_atan(where(abs(x).equals(abs(y)), x.differs(0).to(FLOAT32), ratio))
    angle = where(steep, math.pi / 2 - angle, angle)
    return _with_sign(where(x.viewed(INT32) < 0, math.pi - angle, angle), y)


def _other_side(x: Term) -> Term:
    return apply("sqrt", fma(-x, x, 1.0))


def _erf(x: Term) -> Term:
    """The complement stays far from the subnormals, so its power of two is simply added to its exponent."""
    logarithm = polynomial(abs(x).clamped(high=4.0), _LOG2_ERFC)
    shifted = logarithm + _ROUNDER
    fraction = polynomial(logarithm - (shifted - _ROUNDER), _EXP2)
    far = 1 - (fraction.viewed(INT32) + (shifted.viewed(INT32) << 23)).viewed(FLOAT32)
    return where(apply("le", 1.0, abs(x)), _with_sign(far, x), fma(x, polynomial(x * x, _ERF_TAIL), x))


def _pow(x: Term, y: Term) -> Term:
    """The logarithm is taken in float64, by the series of atanh, because `y` magnifies its error."""
    f, power = (part.to(FLOAT64) for part in _log_parts(abs(x)))
    ratio = f / (f + 2)
    series = polynomial(ratio * ratio, [2 / math.log(2) / odd for odd in range(1, 15, 2)])
    exponent = (_log_of(abs(x).to(FLOAT64), fma(ratio, series, power)) * y.to(FLOAT64)).clamped(-160.0, 129.0)
    whole = exponent + _ROUNDER64 - _ROUNDER64
    size = _scale(polynomial((exponent - whole).to(FLOAT32), _EXP2), whole.to(FLOAT32))
    fractional = apply("trunc", y).differs(y)
    odd = apply("trunc", y * 0.5).differs(y * 0.5) & apply("not", fractional)
    value = where(fractional & (x < 0) & (x > -math.inf), math.nan, where(odd, _with_sign(size, x), size))
    return where(y.equals(0) | x.equals(1) | (x.equals(-1) & apply("isinf", y)), 1, value)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _natural_log,
    "log2": _log_in(2),
    "log10": _log_in(10),
    "log1p": _log1p,
    **{name: _circular(name) for name in ("sin", "cos", "tan")},
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "atan": _atan,
    "atan2": _atan2,
    "erf": _erf,
    "pow": _pow,
}
