// From a sum of squares to the output: value / (Bias + scale * sum)^Beta.

struct Coefficients {
    double wide_scale, wide_bias;
    float scale, bias, beta;
    float slope;  // 2 * Alpha * Beta / LocalSize
};

DEVICE float fast_log2(float value) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

DEVICE float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

__device__ __noinline__ float divide_by_power(float value, float d, float beta) {
    return value / powf(d, beta);
}

// results[i] = values[i] / d[i]^beta, for d >= 0. Returns the largest magnitude of log2(d).
template <int COUNT>
DEVICE float divide_by_powers(const float* values, const float* d, float* results, float beta) {
    float largest_log = 0;
    UNROLL for (int i = 0; i < COUNT; ++i) {
        const float log2_d = fast_log2(d[i]);
        largest_log = fmaxf(largest_log, fabsf(log2_d));
        results[i] = values[i] * fast_exp2(-beta * log2_d);
    }
    // A large exponent has too few fraction bits left for FLOAT32's bound. For BFLOAT16 only the
    // power's range matters.
    if (!FLOAT16 && largest_log * fabsf(beta) > (FLOAT32 ? 16.0f : 125.0f)) {
        UNROLL for (int i = 0; i < COUNT; ++i) results[i] = divide_by_power(values[i], d[i], beta);
    }
    return largest_log;
}

template <int COUNT>
DEVICE void normalise(const float* values, const float* sums, float* results, const Coefficients& c) {
    float d[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) d[i] = fmaf(c.scale, sums[i], c.bias);
    divide_by_powers<COUNT>(values, d, results, c.beta);
}

__device__ __noinline__ double divide_by_wide_power(float value, double d, float beta) {
    return value / pow(d, (double)beta);
}

// For a positive normal number, to about 9 digits. That is enough for any Beta.
DEVICE double wide_log2(double value) {
    const int high = __double2hiint(value), exponent = (high - 0x3fe6a09e) >> 20;
    const double m = __hiloint2double(high - exponent * (1 << 20), __double2loint(value));  // 0.71 to 1.41
    double inverse;
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(inverse) : "d"(m + 1));
    inverse = fma(fma(-(m + 1), inverse, 1.0), inverse, inverse);
    const double s = (m - 1) * inverse, ss = s * s;  // log(m) is 2 atanh(s)
    // log2(m) / s, interpolated in ss at four Chebyshev points. Its relative error is below 7e-10.
    const double ratio =
        2.885390079803323 + ss * (0.9617988388124958 + ss * (0.5767151848601183 + ss * 0.43171772877834125));
    return exponent + s * ratio;
}

// A cast would spend two instructions on flushing subnormal numbers.
DEVICE float to_float(double wide) {
    float value;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(value) : "d"(wide));
    return value;
}

template <int COUNT>
DEVICE void normalise(const float* values, const double* sums, float* results, const Coefficients& c) {
    double d[COUNT];
    bool in_range = true;
    UNROLL for (int i = 0; i < COUNT; ++i) {
        d[i] = fma(c.wide_scale, sums[i], c.wide_bias);
        const bool positive_normal = (unsigned)__double2hiint(d[i]) - 0x00100000 < 0x7fe00000;
        const float exponent = to_float(-(double)c.beta * wide_log2(d[i]));
        in_range &= positive_normal && fabsf(exponent) < 125.0f;
        results[i] = values[i] * fast_exp2(exponent);
    }
    if (in_range) return;
    UNROLL for (int i = 0; i < COUNT; ++i) results[i] = divide_by_wide_power(values[i], d[i], c.beta);
}
