// The operator on a short line of values in registers, shared by the fused kernels.
// Every sum adds only the values of its own window, so an outlier cannot spread.

constexpr int HALO = BEHIND + AHEAD;
// What a line of outputs needs on each side. The gradient reaches through two windows.
constexpr int X_BEFORE = GRADIENT ? HALO : BEHIND;
constexpr int X_AFTER = GRADIENT ? HALO : AHEAD;
constexpr int X_HALO = X_BEFORE + X_AFTER;
constexpr int G_BEFORE = AHEAD;

// sums[i] = terms[i] + ... + terms[i + HALO]. Two neighbouring windows share all but their ends,
// and the pairs within that are shared with the next two.
template <int COUNT> DEVICE void window_sums(const Sum* terms, Sum* sums) {
    UNROLL for (int i = 0; i < COUNT; i += 2) {
        Sum common = HALO % 2 ? terms[i + HALO] : terms[i + HALO - 1] + terms[i + HALO];
        UNROLL for (int k = 1; k < HALO - 1; k += 2) common += terms[i + k] + terms[i + k + 1];
        sums[i] = common + terms[i];
        if (i + 1 < COUNT) sums[i + 1] = common + terms[i + HALO + 1];
    }
}

template <int COUNT> DEVICE void square_sums(const float* x, Sum* sums) {
    Sum squares[COUNT + HALO];
    UNROLL for (int i = 0; i < COUNT + HALO; ++i) squares[i] = to_sum(x[i]) * to_sum(x[i]);
    window_sums<COUNT>(squares, sums);
}

#if GRADIENT
// One element in float64. x and g point at it, and it is number `at` of `length` on its axis.
__device__ __noinline__ float wide_gradient(const Element* x, const Element* g, Index stride,
                                            Index at, Index length, double scale, double bias,
                                            double beta) {
    double result = 0, terms = 0;
    _Pragma("unroll 1") for (int j = -AHEAD; j <= BEHIND; ++j) {
        if (at + j < 0 || at + j >= length) continue;
        double sum = 0;
        _Pragma("unroll 1") for (int k = j - BEHIND; k <= j + AHEAD; ++k) {
            const double value = at + k >= 0 && at + k < length ? widen(x[k * stride]) : 0.0f;
            sum += value * value;
        }
        const double d = bias + scale * sum;
        const double lead = widen(g[j * stride]) * exp2(-beta * log2(d));
        if (j == 0) result = lead;
        terms += lead * widen(x[j * stride]) / d;
    }
    return result - 2 * scale * beta * widen(x[0]) * terms;
}

// x starts X_BEFORE and g starts G_BEFORE ahead of y. Outputs `first` to `last - 1` lie on the axis.
// Returns false if a term may have left float32's range; wide_gradient then has the answer.
template <int COUNT>
DEVICE bool compute_line(const float* x, const float* g, float* y, int first, int last,
                         const Coefficients& c) {
    float sums[COUNT + HALO], d[COUNT + HALO], leads[COUNT + HALO], terms[COUNT + HALO];
    square_sums<COUNT + HALO>(x, sums);
    UNROLL for (int j = 0; j < COUNT + HALO; ++j) {
        const bool inside = j - G_BEFORE >= first && j - G_BEFORE < last;
        d[j] = inside ? fmaf(c.scale, sums[j], c.bias) : 1.0f;
    }
    const float largest_log = divide_by_powers<COUNT + HALO>(g, d, leads, c.beta);
    float largest_term = 0;
    UNROLL for (int j = 0; j < COUNT + HALO; ++j) {
        terms[j] = leads[j] * __fdividef(x[j + BEHIND], d[j]);
        largest_term = fmaxf(largest_term, fabsf(terms[j]));
    }
    window_sums<COUNT>(terms, sums);
    UNROLL for (int i = 0; i < COUNT; ++i)
        y[i] = fmaf(-c.slope * x[i + X_BEFORE], sums[i], leads[i + G_BEFORE]);
    return largest_log * (fabsf(c.beta) + 1) < 60.0f && largest_term < 1e36f;
}
#else
template <int COUNT>
DEVICE bool compute_line(const float* x, const float*, float* y, int, int, const Coefficients& c) {
    Sum sums[COUNT];
    square_sums<COUNT>(x, sums);
    normalise<COUNT>(x + X_BEFORE, sums, y, c);
    return true;
}
#endif

// Writes `count` outputs again where compute_line declined them.
DEVICE void redo_line(const Element* x, const Element* g, Index stride, Element* y, Index y_stride,
                      int count, Index at, Index length, const Coefficients& c) {
#if GRADIENT
    _Pragma("unroll 1") for (int i = 0; i < count; ++i)
        y[i * y_stride] = narrow(wide_gradient(x + i * stride, g + i * stride, stride, at + i,
                                               length, c.wide_scale, c.wide_bias, c.beta));
#endif
}
