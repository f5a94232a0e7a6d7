// The job of `strided_axis` for planes whose size leaves every channel differently aligned (55x55).
// Misaligned loads cost nothing, but a store that covers part of a 32-byte sector costs much.
// So a block gathers its results in shared memory, and each of its rows is written from one sector
// boundary to another. For that it computes one sector more than its share. An image is one flat
// run here: pixels past a plane's end are the next plane's first, and need no special case.

constexpr int SPAN = THREADS * WIDTH;  // the most pixels that a block computes
constexpr int SECTOR = 2 * VECTOR;
constexpr int LANES = THREADS / ROWS / 2 * 2;  // threads that write one row

// A warp's 16-bit loads are only 64 bytes, so L2 is asked to fetch ahead for its neighbours.
DEVICE Element fetch(const Element* from) {
#if !FLOAT32 && __CUDA_ARCH__ >= 800
    Element bits;
    asm volatile("ld.global.nc.L2::256B.u16 %0, [%1];" : "=h"(bits) : "l"(from));
    return bits;
#else
    return *from;
#endif
}

// `at` is the thread's first output within the image, and `size` the image's.
// Only the first CHECKED_FROM rows are known to end within the image.
template <int CHECKED_FROM>
DEVICE void compute_tile(const Element* __restrict__ image, int at, int stride, int size,
                         Element* results, int pitch, const Coefficients& c) {
    Element loaded[WIDTH][ROWS + HALO];
    at -= BEHIND * stride;
    const Element* from = image + at;
    UNROLL for (int row = 0; row < ROWS + HALO; ++row, at += stride, from += stride) {
        UNROLL for (int i = 0; i < WIDTH; ++i) {
            const bool inside = (row >= BEHIND || at >= -32 * i) && (row < CHECKED_FROM || at < size - 32 * i);
            loaded[i][row] = inside ? fetch(from + 32 * i) : 0;
        }
    }
    UNROLL for (int i = 0; i < WIDTH; ++i) {
        float xs[ROWS + HALO], ys[ROWS];
        UNROLL for (int row = 0; row < ROWS + HALO; ++row) xs[row] = widen(loaded[i][row]);
        compute_line<ROWS>(xs, nullptr, ys, 0, 0, c);
        UNROLL for (int row = 0; row < ROWS; ++row) results[row * pitch + 32 * i] = narrow(ys[row]);
    }
}

// The grid is (chunks of channels, spans of pixels, images).
extern "C" __global__ void __launch_bounds__(THREADS)
staged(const Element* __restrict__ x, const Element* __restrict__, Element* __restrict__ y,
       Coefficients c, int size, int stride, int span) {
    __shared__ __align__(16) Element tile[ROWS * (SPAN + VECTOR)];
    const Index image = (Index)blockIdx.z * size;
    const int offset = blockIdx.y * span, pixels = min(span, stride - offset);
    const int origin = blockIdx.x * ROWS * stride + offset;
    // With this pitch, what is aligned in the tensor is aligned in the tile.
    const int pitch = SPAN + (stride & (VECTOR - 1)), phase = (image + origin) & (SECTOR - 1);
    Element* home = tile + (phase & (VECTOR - 1));
    x += image, y += image + origin;

    const int warp_start = threadIdx.x / 32 * 32 * WIDTH, pixel = warp_start + threadIdx.x % 32;
    if (warp_start < pixels + SECTOR) {
        if (origin + (ROWS - 2) * stride + SPAN <= size)
            compute_tile<BEHIND + ROWS - 1>(x, origin + pixel, stride, size, home + pixel, pitch, c);
        else
            compute_tile<0>(x, origin + pixel, stride, size, home + pixel, pitch, c);
    }
    __syncthreads();

    const int row = threadIdx.x / LANES, lane = threadIdx.x % LANES, start = row * stride;
    if (row >= ROWS) return;
    const int head = -(phase + start) & (SECTOR - 1);
    const int end = min(pixels + (-(phase + start + pixels) & (SECTOR - 1)), size - origin - start);
    const Element* from = home + row * pitch;
    y += start;
    UNROLL for (int turn = 0; turn < SPAN; turn += LANES * VECTOR) {
        const int at = head + lane * VECTOR + turn;
        Pack<VECTOR> piece;
        if (at + VECTOR <= end) piece.load(from + at), piece.store(y + at);
    }
    // Only an image's own ends can lie within a piece.
    if (lane == 0 && origin + start == 0) {
        _Pragma("unroll 1") for (int at = 0; at < head; ++at) y[at] = from[at];
    }
    if (lane == 1 && end > head) {
        _Pragma("unroll 1") for (int at = end - (end - head) % VECTOR; at < end; ++at) y[at] = from[at];
    }
}
