// Turns sums of squares into results.
//
// The squares, D and the gradient's terms can leave float32's range when the result does not.
// The float32 arithmetic here reports where that may have happened, and the kernel then
// computes that element again in float64. arguments.py works out the limits.

struct Range {
    float low, high;

    DEVICE bool holds(float value) const { return value >= low && value <= high; }
};

struct Coefficients {
    double wide_scale, wide_bias;
    float scale, bias;
    float exponent;  // -Beta
    float slope;  // 2 * Alpha * Beta / LocalSize
    Range fast;  // of D: where exp2(-Beta * log2(D)) is accurate enough
    Range safe;  // where float32's range is enough
};

DEVICE float fast_log2(float value) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

DEVICE float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// CuPy compiles with subnormal numbers flushed to zero. A result's last step must keep them, or a
// rounding error could turn the smallest normal number into 0.
DEVICE float last_product(float value, float factor) {
    asm("mul.rn.f32 %0, %0, %1;" : "+f"(value) : "f"(factor));
    return value;
}

DEVICE bool is_finite(float value) { return fabsf(value) < __int_as_float(0x7f800000); }

// d^exponent. A large logarithm has too few fraction bits for FLOAT32's bound, so this splits off
// its whole part first.
DEVICE float precise_power(float d, float exponent) {
    const int bits = __float_as_int(d), binade = (bits - 0x3f3504f3) >> 23;
    const float mantissa = __int_as_float(bits - binade * (1 << 23));  // 0.71 to 1.41
    const float whole = rintf(exponent * binade), rest = fmaf(exponent, binade, -whole);
    return fast_exp2(whole) * fast_exp2(fmaf(exponent, fast_log2(mantissa), rest));
}

// Whether the first `count` values are in the range. This compares their bits as unsigned integers,
// which keeps positive numbers in order and puts NaN after them.
template <int COUNT> DEVICE bool all_within(const float* d, int count, const Range& range) {
    const unsigned low = __float_as_uint(range.low);
    unsigned farthest = 0;
    UNROLL for (int i = 0; i < COUNT; ++i) if (i < count) farthest = max(farthest, __float_as_uint(d[i]) - low);
    return farthest <= __float_as_uint(range.high) - low;
}

// The gradient is scaled up by 2^HEADROOM until its last step. A value that still underflows is too
// small to matter to any normal result. Unlike underflow, overflow shows in the result.
constexpr int HEADROOM = FLOAT16 ? 0 : 64;
constexpr float RAISE = HEADROOM ? 0x1p64f : 1.0f;

// Whether a result that needs float64 is marked as NaN or an infinity. The 16-bit forward kernels
// do not mark results, because the extra branch would slow them down.
constexpr bool MARKED = GRADIENT || FLOAT32;

// d^-Beta, or for the gradient RAISE * d^-(Beta + 1).
// Returns false if any of the first `count` values of d is out of the safe range.
template <int COUNT>
DEVICE bool powers_of(const float* d, float* powers, int count, const Coefficients& c) {
    UNROLL for (int i = 0; i < COUNT; ++i) {
        const float log2_d = fast_log2(d[i]);
        powers[i] = fast_exp2(GRADIENT && !FLOAT32 ? fmaf(c.exponent - 1, log2_d, HEADROOM) : c.exponent * log2_d);
    }
    bool in_range = true;
    if (!MARKED) {  // for FLOAT16, the host has checked that no input can leave the range
        in_range = FLOAT16 || all_within<COUNT>(d, count, c.safe);
    } else if (!all_within<COUNT>(d, COUNT, c.fast)) {
        UNROLL for (int i = 0; i < COUNT; ++i) {
            if (FLOAT32 && !c.fast.holds(d[i])) powers[i] = precise_power(d[i], c.exponent);
            if (!c.safe.holds(d[i])) powers[i] = __int_as_float(0x7fffffff), in_range &= i >= count;
        }
    }
    if (GRADIENT && FLOAT32) {  // Beta + 1 in the exponent would cost too much accuracy
        UNROLL for (int i = 0; i < COUNT; ++i) powers[i] *= __fdividef(RAISE, d[i]);
    }
    return in_range;
}

// Returns false if any of the first `count` results must be computed again.
template <int COUNT>
DEVICE bool normalise(const float* x, const float* sums, float* y, int count, const Coefficients& c) {
    float d[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) d[i] = fmaf(c.scale, sums[i], c.bias);
    const bool in_range = powers_of<COUNT>(d, y, count, c);
    UNROLL for (int i = 0; i < COUNT; ++i) y[i] = last_product(y[i], x[i]);
    return in_range;
}

// The gradient's first half: leads are g / D^Beta, and terms are g * x / D^(Beta + 1).
template <int COUNT>
DEVICE void gradient_terms(const float* x, const float* g, const float* sums, float* leads,
                           float* terms, const Coefficients& c) {
    float d[COUNT], powers[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) d[i] = fmaf(c.scale, sums[i], c.bias);
    powers_of<COUNT>(d, powers, 0, c);
    UNROLL for (int i = 0; i < COUNT; ++i) {
        const float weight = g[i] * powers[i];
        leads[i] = weight * d[i], terms[i] = __fmul_rn(weight, x[i]);  // never fused with a sum
    }
}

// The gradient's second half, from the window sums of the terms. Returns the same as `normalise`.
template <int COUNT>
DEVICE bool gradient_results(const float* x, const float* leads, const float* sums, float* y,
                             int count, const Coefficients& c) {
    bool in_range = true;
    UNROLL for (int i = 0; i < COUNT; ++i) {
        y[i] = fmaf(-c.slope, x[i] * sums[i], leads[i]);
        if (HEADROOM) y[i] = last_product(y[i], 1 / RAISE);
        in_range &= i >= count || is_finite(y[i]);
    }
    return in_range;
}

// The rest of this file does the same in float64, whose range is enough for any input.

// Whether float32 gave the right `result`. `sum` is the sum of squares over its region.
DEVICE bool float32_sufficed(Element result, double sum, const Coefficients& c) {
    if (MARKED) return is_finite(widen(result));
    return sum < 0x1p127 && c.safe.holds(fma(c.wide_scale, sum, c.wide_bias));
}

DEVICE bool is_positive_normal(double value) {
    return (unsigned)__double2hiint(value) - 0x00100000 < 0x7fe00000;
}

// 1 / value, to about 12 digits. It gives NaN for 0 and infinity.
DEVICE double wide_inverse(double value) {
    double inverse;
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(inverse) : "d"(value));
    return fma(fma(-value, inverse, 1.0), inverse, inverse);
}

// log2 of a positive normal number, to about 9 digits. That is enough for any Beta.
DEVICE double wide_log2(double value) {
    const int high = __double2hiint(value), exponent = (high - 0x3fe6a09e) >> 20;
    const double m = __hiloint2double(high - exponent * (1 << 20), __double2loint(value));  // 0.71 to 1.41
    const double s = (m - 1) * wide_inverse(m + 1), ss = s * s;  // log(m) is 2 atanh(s)
    // log2(m) / s, interpolated in ss at four Chebyshev points. Its relative error is below 7e-10.
    const double tail = fma(ss, fma(ss, 0.43171772877834125, 0.5767151848601183), 0.9617988388124958);
    return fma(s, fma(ss, tail, 2.885390079803323), (double)exponent);
}

// A cast would flush subnormal numbers, and spend two instructions on it.
DEVICE float to_float(double wide) {
    float value;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(value) : "d"(wide));
    return value;
}

// d^exponent for d >= 0, with float32's precision. Large finite values are capped here and in
// wide_term, so that they still overflow float32 but give 0, not NaN, when multiplied by 0.
DEVICE double wide_power(double d, double exponent) {
    const double logarithm =
        is_positive_normal(d) ? fmin(exponent * wide_log2(d), 1000.0) : exponent * fast_log2(to_float(d));
    const int whole = min(max(__double2int_rn(logarithm), -1022), 1023);
    return fast_exp2(to_float(logarithm - whole)) * __hiloint2double((whole + 1023) << 20, 0);
}

// Like wide_power, but d may be negative. The code is long and seldom needed, so it is not inlined.
__device__ __noinline__ double any_power(double d, double exponent) {
    return d < 0 ? pow(d, exponent) : wide_power(d, exponent);
}

DEVICE double wide_term(float x, float g, double d, double power) {
    const double factor = (double)g * x * (isinf(d) ? 0 : wide_inverse(d)), term = factor * power;
    return fabs(term) > 0x1p900 && fabs(factor) < 0x1p900 ? copysign(0x1p900, term) : term;
}

template <int COUNT>
DEVICE bool normalise(const float* x, const double* sums, float* y, int, const Coefficients& c) {
    double d[COUNT];
    bool fast = true;
    UNROLL for (int i = 0; i < COUNT; ++i) {
        d[i] = fma(c.wide_scale, sums[i], c.wide_bias);
        const float logarithm = to_float(c.exponent * wide_log2(d[i]));
        fast &= is_positive_normal(d[i]) && fabsf(logarithm) < 125.0f;
        y[i] = last_product(x[i], fast_exp2(logarithm));
    }
    if (fast) return true;
    UNROLL for (int i = 0; i < COUNT; ++i) y[i] = to_float(x[i] * any_power(d[i], c.exponent));
    return true;
}

template <int COUNT>
DEVICE void gradient_terms(const float* x, const float* g, const double* sums, double* leads,
                           double* terms, const Coefficients& c) {
    UNROLL for (int i = 0; i < COUNT; ++i) {
        const double d = fma(c.wide_scale, sums[i], c.wide_bias);
        const double power = d < 0 ? any_power(d, c.exponent) : wide_power(d, c.exponent);
        leads[i] = g[i] * power, terms[i] = wide_term(x[i], g[i], d, power);
    }
}

template <int COUNT>
DEVICE bool gradient_results(const float* x, const double* leads, const double* sums, float* y, int,
                             const Coefficients& c) {
    UNROLL for (int i = 0; i < COUNT; ++i)
        y[i] = to_float(leads[i] + 2 * c.wide_scale * c.exponent * x[i] * sums[i]);
    return true;
}
