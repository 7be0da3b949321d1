// Conversions, and the arithmetic that WGSL lacks or defines otherwise. `library.py` says how these are chosen.

// A driver may assume that no value is infinite or NaN, and may regroup sums. It cannot with what it cannot see.
fn hidden_$T(bits: $U) -> $T {
  return bitcast<$T>(bits | $U(params.zero));
}

fn opaque_$T(x: $T) -> $T {
  return hidden_$T(bitcast<$U>(x));
}

// The same, more cheaply. To a driver each operand is a product and each result a sum, so it can regroup neither.
fn apart_$T(x: $T) -> $T {
  return x * opaque_$T(1.0);
}

fn ended_$T(x: $T) -> $T {
  return x + hidden_$T($SIGN);
}

// A driver would turn `-(x - y)` into `y - x`, whose zero has the other sign.
fn minus_$T(x: $T) -> $T {
  return bitcast<$T>(bitcast<$U>(x) ^ ($SIGN | $U(params.zero)));
}

fn magnitude_$T(x: $T) -> $U {
  return bitcast<$U>(x) & ~$SIGN;
}

fn isnan_$T(x: $T) -> bool {
  return magnitude_$T(x) > $INFINITY;
}

fn isinf_$T(x: $T) -> bool {
  return magnitude_$T(x) == $INFINITY;
}

fn isfinite_$T(x: $T) -> bool {
  return magnitude_$T(x) < $INFINITY;
}

fn copysign_$T(x: $T, y: $T) -> $T {
  return bitcast<$T>(magnitude_$T(x) | (bitcast<$U>(y) & $SIGN));
}

// WGSL's own may return either operand if one is NaN. The first comparison fails only if `y` is, and then both do.
fn min_$T(x: $T, y: $T) -> $T {
  return select(x, y, (y <= hidden_$T($INFINITY)) != (x <= y));
}

fn max_$T(x: $T, y: $T) -> $T {
  return select(x, y, (y >= hidden_$T($SIGN | $INFINITY)) != (x >= y));
}

fn nan_min_$T(x: $T, y: $T) -> $T {
  return select(select(min(x, y), y, isnan_$T(y)), x, isnan_$T(x));
}

fn nan_max_$T(x: $T, y: $T) -> $T {
  return select(select(max(x, y), y, isnan_$T(y)), x, isnan_$T(x));
}

// WGSL's quotient may be 2.5 units off, and its root more. One step of Newton's method corrects all but near ties.
// The reciprocal of a vast divisor would be subnormal, so that is scaled down, which also hides a constant one.
fn div_f32(dividend: f32, divisor: f32) -> f32 {
  let scale = opaque_f32(select(1.0, 0.25, abs(divisor) > 0x1p125));
  let x = dividend * scale;
  let y = opaque_f32(divisor * scale);
  let rough = x / y;
  let better = fma(fma(-y, rough, x), 1.0 / y, rough);
  return select(rough, better, abs(better) > 0.0);
}

fn sqrt_f32(x: f32) -> f32 {
  let rough = sqrt(x);
  let better = fma(fma(-rough, rough, x), 0.5 / rough, rough);
  return select(rough, better, isfinite_f32(better));
}

// Mesa's own lose the sign of a zero, and round some ties to odd.
fn trunc_f64(x: f64) -> f64 {
  return copysign_f64(floor(abs(x)), x);
}

fn round_f64(x: f64) -> f64 {
  let below = floor(abs(x));
  let rest = abs(x) - below;
  let is_odd = floor(0.5 * below) != 0.5 * below;
  return copysign_f64(select(below, below + 1.0, (rest > 0.5) | ((rest == 0.5) & is_odd)), x);
}

// Long division of the significands, which is exact.
fn fmod_$T(x: $T, y: $T) -> $T {
  let sizes = vec2(magnitude_$T(x), magnitude_$T(y));
  if !isfinite_$T(x) | isnan_$T(y) | (sizes.y == 0) { return hidden_$T(~$SIGN); }
  if sizes.x < sizes.y { return x; }
  let exponents = max(sizes >> vec2($FRACTION), vec2<$U>(1));
  let digits = sizes - ((exponents - 1) << vec2($FRACTION));
  var rest = digits.x % digits.y;
  for (var exponent = exponents.x; exponent > exponents.y; exponent--) {
    rest = select(2 * rest, 2 * rest - digits.y, 2 * rest >= digits.y);
  }
  let scaled = opaque_$T($T(rest) / $T($U(1) << $FRACTION));
  return copysign_$T(scaled * bitcast<$T>(exponents.y << $FRACTION), x);
}

// Signed division is made of unsigned. Vulkan leaves the remainder of negative numbers undefined.
fn size_$T(a: $T) -> $U {
  return negated_$T($U(a), a < 0);
}

fn negated_$T(a: $U, is_negated: bool) -> $U {
  return select(a, ~a + 1, is_negated);
}

fn truncdiv_$T(a: $T, b: $T) -> $T {
  return $T(negated_$T(size_$T(a) / size_$T(b), (a ^ b) < 0));
}

fn truncmod_$T(a: $T, b: $T) -> $T {
  return $T(negated_$T(size_$T(a) % size_$T(b), a < 0));
}

fn floordiv_$T(a: $T, b: $T) -> $T {
  return truncdiv_$T(a, b) - $T((truncmod_$T(a, b) != 0) & ((a ^ b) < 0));
}

fn floormod_$T(a: $T, b: $T) -> $T {
  let rest = truncmod_$T(a, b);
  return rest + select(0, b, (rest != 0) & ((a ^ b) < 0));
}

fn halves(bits: u64) -> vec2u {
  return vec2(u32(bits), u32(bits >> 32));
}

fn joined(low: u32, high: u32) -> u64 {
  return u64(low) | (u64(high) << 32);
}

fn popcount_u64(bits: u64) -> u32 {
  let counts = countOneBits(halves(bits));
  return counts.x + counts.y;
}

fn clz_u64(bits: u64) -> u32 {
  let counts = countLeadingZeros(halves(bits));
  return select(counts.y, 32 + counts.x, counts.y == 32);
}

// WGSL saturates too, but at the last integer that the float holds, and it leaves NaN undefined.
fn saturated_$T(x: f32, low: $T, high: $T) -> $T {
  return select(select(max($T(x), low), high, x >= f32(high)), 0, isnan_f32(x));
}

fn saturated_double_$T(x: f64, low: $T, high: $T) -> $T {
  return select(select(max($T(x), low), high, x >= f64(high)), 0, isnan_f64(x));
}

// Floats of 16 bits and fewer are held as their bits. WGSL would not say which way its own conversions round.
fn encode_bfloat16(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select(0x7fff0000u, bits + 0x7fffu + ((bits >> 16) & 1), abs(x) <= hidden_f32(0x7f800000u)) >> 16;
}

fn decode_bfloat16(code: u32) -> f32 {
  return bitcast<f32>(code << 16);
}

// To nearest, ties to even, for a format with so many bits of fraction. Nothing comes out greater than `top`.
fn encode_magnitude(x: f32, fraction: u32, bias: u32, top: u32) -> u32 {
  let size = magnitude_f32(x);
  let dropped = 23 - fraction;
  let normal = (size - ((127 - bias) << 23) + (1u << (dropped - 1)) - 1 + ((size >> dropped) & 1)) >> dropped;
  let subnormal = u32(round(abs(x) * bitcast<f32>((126 + bias + fraction) << 23)));
  return min(select(normal, subnormal, size < ((128 - bias) << 23)), top);
}

fn decode_magnitude(code: u32, fraction: u32, bias: u32) -> u32 {
  let subnormal = f32(code) * bitcast<f32>((128 - bias - fraction) << 23);
  return select((code << (23 - fraction)) + ((127 - bias) << 23), bitcast<u32>(subnormal), code < (1u << fraction));
}

fn encode_float16(x: f32) -> u32 {
  return select(encode_magnitude(x, 10, 15, 0x7c00), 0x7e00u, isnan_f32(x)) | ((bitcast<u32>(x) >> 16) & 0x8000);
}

fn decode_float16(code: u32) -> f32 {
  return unpack2x16float(code).x;
}

fn encode_float8_e5m2(x: f32) -> u32 {
  return select(encode_magnitude(x, 2, 15, 0x7b), 0x7eu, isnan_f32(x)) | ((bitcast<u32>(x) >> 24) & 0x80);
}

fn decode_float8_e5m2(code: u32) -> f32 {
  return decode_float16(code << 8);
}

fn encode_float8_e4m3fn(x: f32) -> u32 {
  return select(encode_magnitude(x, 3, 7, 0x7e), 0x7fu, isnan_f32(x)) | ((bitcast<u32>(x) >> 24) & 0x80);
}

fn decode_float8_e4m3fn(code: u32) -> f32 {
  let size = select(decode_magnitude(code & 0x7f, 3, 7), 0x7fc00000u, (code & 0x7f) == 0x7f);
  return hidden_f32(size | ((code & 0x80) << 24));
}

fn encode_float4_e2m1fn(x: f32) -> u32 {
  return select(encode_magnitude(x, 1, 1, 7) | ((bitcast<u32>(x) >> 28) & 8), 0u, isnan_f32(x));
}

fn decode_float4_e2m1fn(code: u32) -> f32 {
  return bitcast<f32>(decode_magnitude(code & 7, 1, 1) | ((code & 8) << 28));
}

fn encode_float8_e8m0fnu(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select(min((bits + 0x400000u) >> 23, 254u), 255u, (bits == 0) | (bits > 0x7f800000u));
}

fn decode_float8_e8m0fnu(code: u32) -> f32 {
  return hidden_f32((code << 23) | select(0u, 0x400000u, (code == 0) | (code == 255)));
}

// Rounding to odd, after which a second rounding to fewer bits gives what one rounding would have.
fn to_odd_f32(x: f64) -> f32 {
  let near = opaque_f32(f32(x));
  let bits = bitcast<u32>(near) - u32(abs(f64(near)) > abs(x));
  return select(bitcast<f32>(bits | 1), near, (f64(near) == x) | !isfinite_f32(near));
}
