// Functions over vectors of LANES floats. Before including this and the loops that use it, an instruction set
// defines LANES, INLINE, TARGET, NAMED, Floats, Ints, splat, multiply_add, maximum, to_floats, widen and sum_each.

#define UNROLL _Pragma("GCC unroll 16")

INLINE Floats either(Ints chosen, Floats a, Floats b) { return (Floats)(((Ints)a & chosen) | ((Ints)b & ~chosen)); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }

// Returns exp(x) for x <= 0 or NaN, with a relative error of about 2e-7.
INLINE Floats exponential(Floats x) {
  const float round_to_integer = 12582912.0f;
  Floats shifted = multiply_add(x, splat(1.44269504f), splat(round_to_integer)), n = shifted - round_to_integer;
  Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  Floats series = splat(1.0f / 720);
  const float coefficients[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLL for (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(coefficients[i]));
  Floats power_of_two = (Floats)((((Ints)shifted + 127) & 0xff) << 23);
  return (Floats)((Ints)(series * power_of_two) & ~(x < -87.0f));
}

// Returns cap * tanh(score / cap). Near zero it uses a series, because the quotient would suffer cancellation.
INLINE Floats capped(Floats score, float cap) {
  Floats x = score * (1 / cap), square = x * x, decay = exponential(-2 * magnitude(x));
  Floats near = score * multiply_add(square, multiply_add(square, splat(2.0f / 15), splat(-1.0f / 3)), splat(1));
  Floats far = cap * (1 - decay) / (1 + decay);
  return either(square < 0.01f, near, either(x < 0, -far, far));
}

// `widen` reads an fp8 code as float16 bits, so its result must still be multiplied by this factor.
INLINE float widening_factor(int dtype) { return dtype == FLOAT8_E4M3 ? 256 : 1; }
