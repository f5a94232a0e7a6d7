// A window along the contiguous axis, such as the channels of NHWC. The tensor is one flat run.
// A thread takes WIDTH aligned elements, and its halo comes through L1 from the pieces beside them.

constexpr int SIDE = ((X_BEFORE > X_AFTER ? X_BEFORE : X_AFTER) + VECTOR - 1) / VECTOR * VECTOR;

// values[SIDE + i] = from[i] for first <= i < last, and 0 elsewhere.
DEVICE void load_line(float* values, const Element* from, int first, int last) {
    UNROLL for (int start = -SIDE; start < WIDTH + SIDE; start += VECTOR) {
        Pack<VECTOR> piece;
        piece.clear();
        if (start >= first && start + VECTOR <= last) piece.load(from + start);
        else if (RAGGED && start >= first && start < last) {
            UNROLL for (int i = 0; i < VECTOR; ++i)
                if (start + i < last) piece.at[i] = from[start + i];
        }
        UNROLL for (int i = 0; i < VECTOR; ++i) values[SIDE + start + i] = widen(piece.at[i]);
    }
}

DEVICE void store_line(const float* values, Element* to, int last) {
    UNROLL for (int start = 0; start < WIDTH; start += VECTOR) {
        Pack<VECTOR> piece;
        UNROLL for (int i = 0; i < VECTOR; ++i) piece.at[i] = narrow(values[start + i]);
        if (!RAGGED || start + VECTOR <= last) piece.store(to + start);
        else UNROLL for (int i = 0; i < VECTOR; ++i) if (start + i < last) to[start + i] = piece.at[i];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
contiguous_axis(const Element* __restrict__ x, const Element* __restrict__ g, Element* __restrict__ y,
     Coefficients c, Index total, Divisor length) {
    const Index origin = ((Index)blockIdx.x * THREADS + threadIdx.x) * WIDTH;
    if (origin >= total) return;
    Index at;
    length.divide(origin, at);
    x += origin, g += origin, y += origin;
    float xs[WIDTH + 2 * SIDE], ys[WIDTH];
#if RAGGED
    // A row may end anywhere within a piece, so each tap is tested.
    const int last = nearby(total - origin);
    load_line(xs, x, -nearby(origin), last);
    Sum sums[WIDTH];
    int before = nearby(at), after = nearby(length.value - 1 - at);
    UNROLL for (int i = 0; i < WIDTH; ++i) {
        const float* centre = xs + SIDE + i;
        Sum sum = 0;
        UNROLL for (int k = -BEHIND; k <= AHEAD; ++k)
            if (k == 0 || (k < 0 ? -k <= before : k <= after))
                sum = fma(to_sum(centre[k]), to_sum(centre[k]), sum);
        sums[i] = sum;
        before = after ? before + 1 : 0;
        after = after ? after - 1 : nearby(length.value - 1);
    }
    normalise<WIDTH>(xs + SIDE, sums, ys, c);
    store_line(ys, y, last);
#else
    const int first = -nearby(at), last = nearby(length.value - at);
    float gs[WIDTH + 2 * SIDE];
    load_line(xs, x, first, last);
    if (GRADIENT) load_line(gs, g, first, last);
    if (compute_line<WIDTH>(xs + SIDE - X_BEFORE, gs + SIDE - G_BEFORE, ys, first, last, c))
        store_line(ys, y, last);
    else
        redo_line(x, g, 1, y, 1, WIDTH, at, length.value, c);
#endif
}
