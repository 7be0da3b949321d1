// Functions of float32. WGSL's own are loose: its sine may be off by 2^-11, and by anything outside [-pi, pi].

// What the product with log2(e) loses to rounding is put back afterwards.
fn exp_f32(x: f32) -> f32 {
  let power = x * 1.44269502;
  let lost = fma(power, opaque_f32(1.90465421e-9), fma(power, opaque_f32(-0.693147182), x));
  let rough = exp2(power);
  return select(rough, fma(rough, lost, rough), abs(power) < 128.0);
}

fn expm1_f32(x: f32) -> f32 {
  var sum = fma(x, 1.0 / 362880, 1.0 / 40320);
  sum = fma(fma(fma(sum, x, 1.0 / 5040), x, 1.0 / 720), x, 1.0 / 120);
  sum = fma(fma(fma(sum, x, 1.0 / 24), x, 1.0 / 6), x, 0.5);
  return select(exp_f32(x) - 1.0, copysign_f32(fma(sum * x, x, x), x), abs(x) < 0.7);
}

// x is 2^exponent * (1 + f), and log(1 + f) is 2 * s + s * rest, where s = f / (2 + f).
struct Logarithm { exponent: f32, f: f32, s: f32, rest: f32 }

fn logarithm(x: f32) -> Logarithm {
  let size = magnitude_f32(x);
  let is_subnormal = size < 0x800000;
  let bits = bitcast<i32>(select(size, bitcast<u32>(f32(size)), is_subnormal));
  let exponent = (bits - 0x3f3504f3) >> 23;
  let f = opaque_f32(bitcast<f32>(bits - (exponent << 23)) - 1.0);
  let s = f / (2.0 + f);
  let z = s * s;
  let rest = z * fma(fma(fma(fma(z, 2.0 / 11, 2.0 / 9), z, 2.0 / 7), z, 2.0 / 5), z, 2.0 / 3);
  return Logarithm(f32(exponent - select(0, 149, is_subnormal)), f, s, rest);
}

fn log_in_base(x: f32, of_two: f32, of_e: f32) -> f32 {
  let parts = logarithm(x);
  let value = fma(parts.exponent, of_two, fma(-parts.s, parts.f - parts.rest, parts.f) * of_e);
  let bits = bitcast<u32>(x);
  let special = select(select(bits, 0x7fc00000u, bits > 0x80000000u), 0xff800000u, magnitude_f32(x) == 0);
  return select(hidden_f32(special), value, bits - 1 < 0x7f7fffffu);
}

fn log_f32(x: f32) -> f32 {
  return log_in_base(x, 0.693147181, 1.0);
}

fn log2_f32(x: f32) -> f32 {
  return log_in_base(x, 1.0, 1.44269504);
}

fn log10_f32(x: f32) -> f32 {
  return log_in_base(x, 0.301029996, 0.434294482);
}

fn log1p_f32(x: f32) -> f32 {
  let sum = opaque_f32(1.0 + x);
  let lost = (x - opaque_f32(sum - 1.0)) / sum;
  return select(log_f32(sum) + select(0.0, lost, isfinite_f32(lost)), x, sum == 1.0);
}

// The exponent is worked out as a sum of two floats, since any error in it is magnified.
fn pow_f32(x: f32, y: f32) -> f32 {
  let parts = logarithm(x);
  let divisor = opaque_f32(2.0 + parts.f);
  let s = opaque_f32(parts.s);
  let s_lost = (fma(-s, divisor, parts.f) - s * (parts.f - opaque_f32(divisor - 2.0))) / divisor;
  let high = opaque_f32(s * 2.88539004);
  let low = fma(s, 2.88539004, -high) + s * 3.85192606e-8 + fma(s, parts.rest, 2.0 * s_lost) * 1.44269504;
  let terms = vec2(opaque_f32(y * parts.exponent), opaque_f32(y * high));
  let lost = fma(y, parts.exponent, -terms.x) + fma(y, high, -terms.y) + y * low;
  let whole = round(terms);
  let fraction = opaque_f32(terms.x - whole.x) + opaque_f32(terms.y - whole.y) + lost;
  let count = i32(whole.x + whole.y + round(fraction));
  let scales = bitcast<vec2f>((vec2(count >> 1, count - (count >> 1)) + 127) << vec2(23u));
  var size = opaque_f32(exp2(fraction - round(fraction)) * scales.x) * scales.y;
  if !(abs(y * (parts.exponent + high)) < 200.0) | !isfinite_f32(x) | (magnitude_f32(x) == 0) {
    size = hidden_f32(select(0u, 0x7f800000u, (abs(x) > 1.0) == (y > 0.0)));
  }
  let is_whole = floor(y) == y;
  let is_odd = is_whole & (floor(0.5 * y) != 0.5 * y);
  if (y == 0.0) | (x == 1.0) | ((x == -1.0) & is_whole & !is_odd) { return 1.0; }
  if y == 1.0 { return x; }
  if isnan_f32(x) | isnan_f32(y) | ((x < 0.0) & isfinite_f32(x) & !is_whole) { return hidden_f32(0x7fc00000u); }
  return select(size, copysign_f32(size, x), is_odd);
}

fn sinh_f32(x: f32) -> f32 {
  let less = expm1_f32(abs(x));
  return copysign_f32(select(1.35914091 * exp_f32(abs(x) - 1.0), 0.5 * (less + less / (less + 1.0)), abs(x) < 20.0), x);
}

fn cosh_f32(x: f32) -> f32 {
  let whole = exp_f32(abs(x));
  return select(1.35914091 * exp_f32(abs(x) - 1.0), fma(0.5, whole, 0.5 / whole), abs(x) < 20.0);
}

fn tanh_f32(x: f32) -> f32 {
  let less = expm1_f32(2.0 * abs(x));
  return copysign_f32(select(less / (less + 2.0), 1.0, abs(x) > 10.0), x);
}

// Below 1 it is Taylor's series. Above, log(erfc(x)) has been fitted by least squares.
fn erf_f32(x: f32) -> f32 {
  let z = x * x;
  var near = fma(fma(fma(z, 1.48071928e-8, -1.63658447e-7), z, 1.64621144e-6), z, -1.49256504e-5);
  near = fma(fma(fma(near, z, 1.2055333e-4), z, -8.54832702e-4), z, 5.22397763e-3);
  near = fma(fma(fma(fma(near, z, -0.0268661706), z, 0.112837917), z, -0.376126389), z, 0.128379167);
  let t = min(abs(x), 4.0) - 1.0;
  var far = fma(fma(fma(t, -1.95854263e-5, 2.78633583e-4), t, -1.99137023e-3), t, 0.0100285392);
  far = fma(fma(fma(fma(far, t, -0.0415560901), t, -0.843108416), t, -2.63896751), t, -1.84960556);
  return select(fma(near, x, x), copysign_f32(1.0 - exp_f32(far), x), abs(x) >= 1.0);
}

fn high_product(a: u32, b: u32) -> u32 {
  let middle = (a >> 16) * (b & 0xffff) + (((a & 0xffff) * (b & 0xffff)) >> 16);
  return (a >> 16) * (b >> 16) + (middle >> 16) + (((middle & 0xffff) + (a & 0xffff) * (b >> 16)) >> 16);
}

// The sine and cosine. The significand is multiplied by the 96 bits of 2 / pi that matter at its exponent, which
// gives the quadrant in the top two bits, and the angle within it in the rest.
fn sincos(x: f32) -> vec2f {
  var table = array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu);
  var angle = abs(x);
  var quadrant = 0u;
  if angle > 0.785398 {
    let first = (magnitude_f32(x) >> 23) - 120;
    let at = first >> 5;
    let words = vec4(table[at], table[at + 1], table[at + 2], table[at + 3]);
    let window = (words.xyz << vec3(first & 31)) | ((words.yzw >> vec3(1u)) >> vec3(31 - (first & 31)));
    let digits = (bitcast<u32>(x) & 0x7fffff) | 0x800000;
    let low = digits * window.y + high_product(digits, window.z);
    let high = digits * window.x + high_product(digits, window.y) + u32(low < digits * window.y);
    quadrant = (high + 0x20000000) >> 30;
    let sign = bitcast<u32>(bitcast<i32>(high << 2) >> 31);
    let size = fma(f32(low ^ sign), 0x1p-32, f32((high ^ sign) & 0x1fffffff)) * (1.57079633 * 0x1p-30);
    angle = select(select(size, -size, sign != 0), hidden_f32(0x7fc00000u), !isfinite_f32(x));
  }
  let z = angle * angle;
  let sine = fma(angle * z, fma(fma(fma(z, 1.0 / 362880, -1.0 / 5040), z, 1.0 / 120), z, -1.0 / 6), angle);
  let cosine = fma(fma(fma(fma(fma(z, -1.0 / 3628800, 1.0 / 40320), z, -1.0 / 720), z, 1.0 / 24), z, -0.5), z, 1.0);
  let sizes = bitcast<vec2u>(select(vec2(sine, cosine), vec2(cosine, sine), (quadrant & 1) != 0));
  let signs = vec2((quadrant << 30) ^ bitcast<u32>(x), (quadrant + 1) << 30) & vec2(0x80000000u);
  return bitcast<vec2f>(sizes ^ signs);
}

fn sin_f32(x: f32) -> f32 {
  return sincos(x).x;
}

fn cos_f32(x: f32) -> f32 {
  return sincos(x).y;
}

fn tan_f32(x: f32) -> f32 {
  let both = sincos(x);
  return div_f32(both.x, both.y);
}

// The ratio is brought within tan(pi / 8), for Taylor's series.
fn atan2_f32(y: f32, x: f32) -> f32 {
  var ratio = div_f32(min(abs(x), abs(y)), max(abs(x), abs(y)));
  ratio = select(ratio, f32(isinf_f32(x)), !isfinite_f32(ratio));
  let is_shifted = ratio > 0.414213562;
  let t = select(ratio, div_f32(ratio - 1.0, ratio + 1.0), is_shifted);
  let z = t * t;
  var sum = fma(fma(fma(z, 1.0 / 17, -1.0 / 15), z, 1.0 / 13), z, -1.0 / 11);
  sum = fma(fma(fma(fma(sum, z, 1.0 / 9), z, -1.0 / 7), z, 1.0 / 5), z, -1.0 / 3);
  var angle = fma(sum * z, t, t) + select(0.0, 0.785398163, is_shifted);
  angle = select(angle, 1.57079633 - angle, abs(y) > abs(x));
  angle = select(angle, 3.14159265 - angle, bitcast<i32>(x) < 0);
  return select(copysign_f32(angle, y), hidden_f32(0x7fc00000u), isnan_f32(x) | isnan_f32(y));
}

fn atan_f32(x: f32) -> f32 {
  return atan2_f32(x, 1.0);
}

fn asin_f32(x: f32) -> f32 {
  return atan2_f32(x, sqrt_f32(opaque_f32(1.0 - x) * opaque_f32(1.0 + x)));
}

fn acos_f32(x: f32) -> f32 {
  return atan2_f32(sqrt_f32(opaque_f32(1.0 - x) * opaque_f32(1.0 + x)), x);
}
