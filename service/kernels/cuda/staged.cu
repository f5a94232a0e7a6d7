// Does the job of `strided_axis` for planes of an odd size, such as 55x55, where the channels are
// not all aligned alike. Misaligned loads are cheap, but a store that covers only part of a 32-byte
// sector is slow. So a block gathers its results in shared memory, and writes each row from one
// sector boundary to another. To do that, it computes one sector more than its share.

constexpr int SPAN = THREADS * WIDTH;  // the most pixels that a block computes
constexpr int SECTOR = 2 * VECTOR;
constexpr int LANES = THREADS / ROWS / 2 * 2;  // threads that write one row
constexpr int TALL = ROWS + HALO;

// A thread's pixels are 32 apart. Only rows `first` to `last - 1` exist.
template <bool INTERIOR>
DEVICE void load_rows(Loaded (*loaded)[TALL], const Element* from, int stride, int first, int last) {
    UNROLL for (int row = -BEHIND; row < ROWS + AHEAD; ++row) {
        const Element* start = advance(from, row, stride * sizeof(Element));
        const bool inside = INTERIOR || (row < 0 ? row >= first : row == 0 || row < last);
        UNROLL for (int i = 0; i < WIDTH; ++i) loaded[i][BEHIND + row] = inside ? fetch(start + 32 * i) : 0;
    }
}

// The grid is (chunks of channels, spans of pixels, images).
extern "C" __global__ void __launch_bounds__(THREADS)
staged(const Element* __restrict__ x, const Element* __restrict__, Element* __restrict__ y,
       Coefficients c, Region region, int length, int stride, int span) {
    __shared__ __align__(16) Element tile[ROWS * (SPAN + VECTOR)];
    const int channel = blockIdx.x * ROWS, last = length - channel;
    const int offset = blockIdx.y * span, remaining = stride - offset;
    const Index origin = (Index)blockIdx.z * (length * stride) + (channel * stride + offset);
    // If a block takes whole planes, they are contiguous in the tile, as in the tensor. With either
    // pitch, an element that is aligned in the tensor is also aligned in the tile.
    const bool whole = span == stride;
    const int pitch = whole ? stride : SPAN + (stride & (VECTOR - 1)), phase = origin & (SECTOR - 1);
    Element* home = tile + (phase & (VECTOR - 1));

    const int warp_start = threadIdx.x / 32 * 32 * WIDTH;
    if (warp_start < min(span + SECTOR, remaining)) {
        // The last warp moves back to stay within the plane, and drops what is not its own.
        const int pixel = min(warp_start, remaining - 32 * WIDTH) + threadIdx.x % 32;
        Loaded loaded[WIDTH][TALL];
        if (channel >= BEHIND && last >= ROWS + AHEAD) load_rows<true>(loaded, x + origin + pixel, stride, 0, 0);
        else load_rows<false>(loaded, x + origin + pixel, stride, -channel, last);
        bool in_range = true;
        UNROLL for (int i = 0; i < WIDTH; ++i) {
            float xs[TALL], ys[ROWS];
            UNROLL for (int row = 0; row < TALL; ++row) xs[row] = widen(loaded[i][row]);
            in_range &= compute_line<ROWS>(xs, nullptr, ys, ROWS, c);
            const int column = pixel + 32 * i;
            UNROLL for (int row = 0; row < ROWS; ++row) {
                const Element result = narrow(ys[row]);
                if (column >= warp_start) home[row * pitch + column] = result;
            }
        }
        NO_UNROLL for (int i = 0; !in_range && i < min(last, ROWS) * WIDTH; ++i) {
            const int row = i / WIDTH, column = pixel + i % WIDTH * 32;
            const Index index = origin + (row * stride + column);
            if (column >= warp_start) redo(home[row * pitch + column], x, x, index, c, region);
        }
    }
    __syncthreads();

    const int row = threadIdx.x / LANES, lane = threadIdx.x % LANES, start = row * stride;
    const int rows = min(last, ROWS), limit = whole ? (rows - row) * stride : remaining;
    if (row >= rows) return;
    const bool opens = whole ? row == 0 : offset == 0;  // no other row writes its first pixels
    const int head = -(phase + start) & (opens ? VECTOR - 1 : SECTOR - 1);
    const int end = min(span + (-(phase + start + span) & (SECTOR - 1)), limit);
    const Element* from = home + row * pitch;
    y += origin + start;
    UNROLL for (int turn = 0; turn < SPAN; turn += LANES * VECTOR) {
        const int at = head + lane * VECTOR + turn;
        Pack<VECTOR> piece;
        if (at + VECTOR <= end) piece.load(from + at), piece.store(y + at);
    }
    // Only the ends of a run can lie within a piece.
    const int tail = max(end - head, 0) & (VECTOR - 1);
    UNROLL for (int turn = 0; turn < VECTOR - 1; turn += LANES) {
        const int at = lane + turn;
        if (opens && at < head) y[at] = from[at];
        if (at < tail) y[end - 1 - at] = from[end - 1 - at];
    }
}
