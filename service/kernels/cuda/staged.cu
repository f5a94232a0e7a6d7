// The job of `columns` for planes whose size leaves every channel differently aligned (55x55).
// A block moves its tile through shared memory in aligned 16-byte pieces. The tile's pitch equals
// the plane size modulo VECTOR, so a piece that is aligned in one memory is aligned in the other.

constexpr int SPAN = THREADS * WIDTH;     // the most pixels in a tile
constexpr int SLOTS = SPAN / VECTOR + 1;  // aligned pieces that cover one row
constexpr int MAX_PITCH = SPAN + 3 * VECTOR;

// Copies `count` elements and fills the rest of the piece with zeros.
DEVICE void fetch(Element* to, const Element* from, int count) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                     (unsigned)__cvta_generic_to_shared(to)),
                 "l"(from), "r"(count * (int)sizeof(Element))
                 : "memory");
#else
    Pack<VECTOR> piece;
    piece.clear();
    if (count == VECTOR) piece.load(from);
    else UNROLL for (int i = 0; i < VECTOR; ++i) if (i < count) piece.at[i] = from[i];
    piece.store(to);
#endif
}

DEVICE void await_fetches() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}

struct Tile {
    Index origin, stride, total;  // in the tensor
    int pitch, pixels, first, last;

    // Returns where in `shared` the tile's first output row starts.
    template <int COUNT> DEVICE int stage(Element* shared, const Element* tensor, int before) const {
        const Index top = origin - before * stride;
        const int shift = (int)top & (VECTOR - 1);
        UNROLL for (int turn = 0; turn < COUNT * SLOTS; turn += THREADS) {
            const unsigned slot = turn + threadIdx.x;
            const int row = slot / SLOTS, start = shift + row * pitch;
            const int pixel = slot % SLOTS * VECTOR - (start & (VECTOR - 1));
            if (row >= COUNT || pixel >= pixels) continue;
            const bool inside = row - before >= first && row - before < last;
            const Index from = inside ? top + row * stride + pixel : 0;
            fetch(shared + start + pixel, tensor + from,
                  inside ? (int)min(total - from, (Index)VECTOR) : 0);
        }
        return shift + before * pitch;
    }

    DEVICE void write_back(const Element* shared, int home, Element* tensor) const {
        const int rows = min(last, ROWS);
        tensor += origin;
        UNROLL for (int turn = 0; turn < ROWS * (SLOTS - 1); turn += THREADS) {
            const unsigned slot = turn + threadIdx.x;
            const int row = slot / (SLOTS - 1), start = home + row * pitch;
            const int pixel = slot % (SLOTS - 1) * VECTOR + (-start & (VECTOR - 1));
            if (row >= rows || pixel + VECTOR > pixels) continue;
            Pack<VECTOR> piece;
            piece.load(shared + start + pixel);
            piece.store(tensor + row * stride + pixel);
        }
        // Each row's ragged ends share their pieces with other blocks, so they go one by one.
        for (unsigned slot = threadIdx.x; slot < rows * 2 * VECTOR; slot += THREADS) {
            const int row = slot / (2 * VECTOR), start = home + row * pitch, step = slot % VECTOR;
            const bool head = slot & VECTOR;
            const int pixel = head ? step : pixels - 1 - step;
            const int ragged = (head ? -start : start + pixels) & (VECTOR - 1);
            if (step < min(ragged, pixels)) tensor[row * stride + pixel] = shared[start + pixel];
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
staged(const Element* __restrict__ x, const Element* __restrict__ g, Element* __restrict__ y,
       Coefficients c, Index total, Index length, Index inner, Index span, Divisor chunks,
       Divisor spans) {
    __shared__ __align__(16) Element x_tile[(ROWS + X_HALO) * MAX_PITCH];
    __shared__ __align__(16) Element g_tile[GRADIENT ? (ROWS + HALO) * MAX_PITCH : 1];
    Index chunk, part;
    const Index image = spans.divide(chunks.divide(blockIdx.x, chunk), part);
    const Index at = chunk * ROWS;
    const Tile tile = {(image * length + at) * inner + part * span, inner, total,
                       SPAN + 2 * VECTOR + ((int)inner & (VECTOR - 1)),
                       (int)min(span, inner - part * span), -nearby(at), nearby(length - at)};
    const int x_home = tile.stage<ROWS + X_HALO>(x_tile, x, X_BEFORE);
    const int g_home = GRADIENT ? tile.stage<ROWS + HALO>(g_tile, g, G_BEFORE) : 0;
    await_fetches();

    // A thread alone reads its column, so the results can replace it.
    for (int pixel = threadIdx.x; pixel < tile.pixels; pixel += THREADS) {
        Element* column = x_tile + x_home + pixel;
        float xs[ROWS + X_HALO], gs[ROWS + HALO], ys[ROWS];
        UNROLL for (int row = 0; row < ROWS + X_HALO; ++row)
            xs[row] = widen(column[(row - X_BEFORE) * tile.pitch]);
        if (GRADIENT) {
            UNROLL for (int row = 0; row < ROWS + HALO; ++row)
                gs[row] = widen(g_tile[g_home + pixel + (row - G_BEFORE) * tile.pitch]);
        }
        const bool in_range = compute_line<ROWS>(xs, gs, ys, tile.first, tile.last, c);
        UNROLL for (int row = 0; row < ROWS; ++row) column[row * tile.pitch] = narrow(ys[row]);
        if (!in_range)
            redo_line(x + tile.origin + pixel, g + tile.origin + pixel, inner, column, tile.pitch,
                      min(tile.last, ROWS), at, length, c);
    }
    __syncthreads();
    tile.write_back(x_tile, x_home, y);
}
