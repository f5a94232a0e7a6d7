// What the fused kernels share: the operator on a short line of values in registers, and the
// float64 fallback for single elements.
// Every sum adds only the values of its own window, so an outlier cannot spread.

constexpr int HALO = BEHIND + AHEAD;
// What a line of outputs needs on each side. The gradient reaches through two windows.
constexpr int X_BEFORE = GRADIENT ? HALO : BEHIND;
constexpr int X_AFTER = GRADIENT ? HALO : AHEAD;
constexpr int X_HALO = X_BEFORE + X_AFTER;
constexpr int G_BEFORE = AHEAD;

// A sum of values, or of their squares. Left to itself, the compiler would fuse the products of
// some sums and not of others, and a result would depend on which thread computes it.
template <bool SQUARED> DEVICE Sum begin_sum(float value) {
    return !SQUARED ? value : NEEDS_FLOAT64 ? to_sum(value) * to_sum(value) : __fmul_rn(value, value);
}

template <bool SQUARED> DEVICE Sum add_to(Sum sum, float value) {
    return SQUARED ? fma(to_sum(value), to_sum(value), sum) : sum + value;
}

// sums[i] = terms[i] + ... + terms[i + LENGTH - 1], from the sums of half as many.
template <int COUNT, int LENGTH> DEVICE void sums_by_halves(const Sum* terms, Sum* sums) {
    if constexpr (LENGTH == 1) {
        UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = terms[i];
    } else {
        Sum halves[COUNT + LENGTH / 2];
        sums_by_halves<COUNT + LENGTH / 2, LENGTH / 2>(terms, halves);
        UNROLL for (int i = 0; i < COUNT; ++i) {
            sums[i] = halves[i] + halves[i + LENGTH / 2];
            if (LENGTH % 2) sums[i] += terms[i + LENGTH - 1];
        }
    }
}

// sums[i] covers values[i] to values[i + REACH]. Two neighbouring windows share all but their ends,
// so the shared part is summed once, from pairs of values. The order of the additions then depends
// on whether i is even, which is why every kernel starts its lines at even indices.
template <int COUNT, bool SQUARED, int REACH = HALO> DEVICE void window_sums(const float* values, Sum* sums) {
    constexpr int TWOS = (COUNT + 1) / 2, PAIRS = REACH / 2;
    Sum common[TWOS];
    if constexpr (PAIRS > 0) {
        Sum pairs[TWOS + PAIRS - 1];
        UNROLL for (int i = 0; i < TWOS + PAIRS - 1; ++i)
            pairs[i] = add_to<SQUARED>(begin_sum<SQUARED>(values[2 * i + 1]), values[2 * i + 2]);
        sums_by_halves<TWOS, PAIRS>(pairs, common);
    }
    UNROLL for (int i = 0; i < (REACH % 2 ? TWOS : 0); ++i)
        common[i] = PAIRS ? add_to<SQUARED>(common[i], values[2 * i + REACH]) : begin_sum<SQUARED>(values[2 * i + 1]);
    UNROLL for (int i = 0; i < COUNT; ++i) {
        const float end = values[i % 2 ? i + REACH : i];
        sums[i] = REACH ? add_to<SQUARED>(common[i / 2], end) : begin_sum<SQUARED>(end);
    }
}

// x starts X_BEFORE elements before y, and g starts G_BEFORE before y. Both are 0 outside the axis.
// Returns false if any of the first `count` outputs needs `redo`.
template <int COUNT>
DEVICE bool compute_line(const float* x, const float* g, float* y, int count, const Coefficients& c) {
#if GRADIENT
    float sums[COUNT + HALO], leads[COUNT + HALO], terms[COUNT + HALO];
    window_sums<COUNT + HALO, true>(x, sums);
    gradient_terms<COUNT + HALO>(x + BEHIND, g, sums, leads, terms, c);
    window_sums<COUNT, false>(terms, sums);
    return gradient_results<COUNT>(x + X_BEFORE, leads + G_BEFORE, sums, y, count, c);
#else
    Sum sums[COUNT];
    window_sums<COUNT, true>(x, sums);
    return normalise<COUNT>(x + X_BEFORE, sums, y, count, c);
#endif
}

// The axes that the window covers, slowest first.
struct Region {
    Divisor strides[3], lengths[3];
};

// The sum of term(j) over the elements j from BEFORE behind `index` to AFTER ahead on every axis.
template <int BEFORE, int AFTER, int AXIS = 0, typename Term>
DEVICE double region_sum(Index index, const Region& region, Term term) {
    if constexpr (AXIS == max_of(1, OVER_DEPTH + OVER_HEIGHT + OVER_WIDTH)) {
        return term(index);
    } else {
        const Divisor &stride = region.strides[AXIS], &length = region.lengths[AXIS];
        Index at;
        length.divide(stride.divide(index, at), at);
        const int last = min(nearby(length.value - 1 - at), AFTER);
        double sum = 0;
        NO_UNROLL for (int k = -min(nearby(at), BEFORE); k <= last; ++k)
            sum += region_sum<BEFORE, AFTER, AXIS + 1>(index + k * stride.value, region, term);
        return sum;
    }
}

// Computes the `result` of element `index` again in float64, if float32 was not enough for it.
DEVICE void redo(Element& result, const Element* x, const Element* g, Index index, const Coefficients& c,
                 const Region& region) {
    if (MARKED && is_finite(widen(result))) return;
    const float centre = widen(x[index]);
    if (isnan(centre) || (GRADIENT && isnan(widen(g[index])))) return;  // no precision would help
    const auto squares_around = [&](Index j) {
        return region_sum<BEHIND, AHEAD>(j, region, [&](Index k) { return (double)widen(x[k]) * widen(x[k]); });
    };
#if GRADIENT
    const double wide = region_sum<AHEAD, BEHIND>(index, region, [&](Index j) {
        const double d = fma(c.wide_scale, squares_around(j), c.wide_bias), power = wide_power(d, c.exponent);
        const double term = wide_term(widen(x[j]), widen(g[j]), d, power);
        return (j == index ? widen(g[j]) * power : 0) + 2 * c.wide_scale * c.exponent * centre * term;
    });
#else
    const double sum = squares_around(index);
    if (float32_sufficed(result, sum, c)) return;
    const double wide = centre * wide_power(fma(c.wide_scale, sum, c.wide_bias), c.exponent);
#endif
    result = narrow(to_float(wide));
}
