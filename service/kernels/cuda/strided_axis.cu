// A window along a strided axis, such as the channels of NCHW. A thread takes WIDTH neighbouring
// pixels through ROWS channels, and loads them and their halo before it uses any.
// Consecutive blocks take consecutive chunks of channels, so a chunk's halo is still in L2.

template <bool INTERIOR, int COUNT>
DEVICE void load_rows(Pack<WIDTH>* rows, const Element* from, int stride, int before, int first,
                      int last) {
    from -= before * (Index)stride;
    UNROLL for (int row = -before; row < COUNT - before; ++row, from += stride) {
        if (INTERIOR || (row >= first && row < last)) rows[before + row].load(from);
        else rows[before + row].clear();
    }
}

template <bool INTERIOR>
DEVICE bool compute_chunk(const Element* __restrict__ x, const Element* __restrict__ g,
                          Element* __restrict__ y, int stride, int first, int last,
                          const Coefficients& c) {
    Pack<WIDTH> x_rows[ROWS + X_HALO], g_rows[ROWS + HALO], y_rows[ROWS];
    load_rows<INTERIOR, ROWS + X_HALO>(x_rows, x, stride, X_BEFORE, first, last);
    if (GRADIENT) load_rows<INTERIOR, ROWS + HALO>(g_rows, g, stride, G_BEFORE, first, last);
    bool in_range = true;
    UNROLL for (int pixel = 0; pixel < WIDTH; ++pixel) {
        float xs[ROWS + X_HALO], gs[ROWS + HALO], ys[ROWS];
        UNROLL for (int row = 0; row < ROWS + X_HALO; ++row) xs[row] = x_rows[row].value(pixel);
        if (GRADIENT) {
            UNROLL for (int row = 0; row < ROWS + HALO; ++row) gs[row] = g_rows[row].value(pixel);
        }
        in_range &= compute_line<ROWS>(xs, gs, ys, INTERIOR ? ROWS : last, c);
        UNROLL for (int row = 0; row < ROWS; ++row) y_rows[row].at[pixel] = narrow(ys[row]);
    }
    UNROLL for (int row = 0; row < ROWS; ++row, y += stride)
        if (INTERIOR || row < last) y_rows[row].store(y);
    return in_range;
}

extern "C" __global__ void __launch_bounds__(THREADS)
strided_axis(const Element* __restrict__ x, const Element* __restrict__ g, Element* __restrict__ y,
        Coefficients c, Region region, Index outer, Index length, Divisor inner, Divisor chunks) {
    Index chunk, pixel;
    const Index tile = chunks.divide(blockIdx.x, chunk);
    const Index image = inner.divide((tile * THREADS + threadIdx.x) * WIDTH, pixel);
    if (image >= outer) return;
    const Index at = chunk * ROWS;
    const int stride = inner.value;
    const Index origin = (image * length + at) * stride + pixel;
    const int first = -nearby(at), last = nearby(length - at);
    const bool in_range =
        first <= -X_BEFORE && last >= ROWS + X_AFTER
            ? compute_chunk<true>(x + origin, g + origin, y + origin, stride, first, last, c)
            : compute_chunk<false>(x + origin, g + origin, y + origin, stride, first, last, c);
    if (in_range) return;
    NO_UNROLL for (int i = 0; i < min(last, ROWS) * WIDTH; ++i) {
        const Index index = origin + (Index)(i / WIDTH) * stride + i % WIDTH;
        redo(y[index], x, g, index, c, region);
    }
}
