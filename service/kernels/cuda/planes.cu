// A square window over the two fastest axes: the spatial region of NCHW, in one pass.
// The tensor is one tall image, cut into strips of ROWS rows with no regard to where planes end.
// A thread sums down one column of a strip in registers, and across through shared memory.
// The first BEHIND and last AHEAD threads of a block only feed their neighbours.

constexpr int TALL = ROWS + HALO;

extern "C" __global__ void __launch_bounds__(THREADS)
planes(const Element* __restrict__ x, const Element* __restrict__, Element* __restrict__ y,
       Coefficients c, Index total_rows, Divisor height, Divisor width) {
    __shared__ float column_sums[ROWS][THREADS];
    const int lane = threadIdx.x;
    Index column, top;
    const Index place = (Index)blockIdx.x * (THREADS - HALO) + lane - BEHIND;
    const Index row = width.divide(max(place, (Index)0), column) * ROWS;
    const Index stride = width.value, origin = row * stride + column;
    const int first = -nearby(row), last = nearby(total_rows - row);

    float xs[TALL];
    const Element* from = x + origin - BEHIND * stride;
    if (first <= -BEHIND && last >= ROWS + AHEAD) {
        UNROLL for (int i = 0; i < TALL; ++i, from += stride) xs[i] = widen(*from);
    } else {
        UNROLL for (int i = 0; i < TALL; ++i, from += stride)
            xs[i] = i - BEHIND >= first && i - BEHIND < last ? widen(*from) : 0.0f;
    }

    // Bit i of `seams` says that xs[i] is the first row of a plane.
    height.divide(row, top);
    const int period = nearby(height.value);
    unsigned seams = 0;
    for (int i = BEHIND - nearby(top); i >= 0; i -= period) seams |= 1u << i;
    for (int i = BEHIND + nearby(height.value - top); i < TALL; i += period) seams |= 1u << i;

    float sums[ROWS];
    UNROLL for (int i = 0; i < ROWS; ++i) {
        const int centre = i + BEHIND;
        float sum = xs[centre] * xs[centre];
        UNROLL for (int k = 1; k <= BEHIND; ++k)
            if (!(seams & ((1u << k) - 1) << (centre - k + 1)))
                sum = fmaf(xs[centre - k], xs[centre - k], sum);
        UNROLL for (int k = 1; k <= AHEAD; ++k)
            if (!(seams & ((1u << k) - 1) << (centre + 1)))
                sum = fmaf(xs[centre + k], xs[centre + k], sum);
        column_sums[i][lane] = sums[i] = sum;
    }
    __syncthreads();
    if (lane < BEHIND || lane >= THREADS - AHEAD) return;

    const int left = nearby(column), right = nearby(stride - 1 - column);
    UNROLL for (int k = -BEHIND; k <= AHEAD; ++k) {
        if (k == 0 || (k < 0 ? -k > left : k > right)) continue;
        UNROLL for (int i = 0; i < ROWS; ++i) sums[i] += column_sums[i][lane + k];
    }
    y += origin;
    UNROLL for (int i = 0; i < ROWS; ++i, y += stride) {
        const Element result = narrow(normalise(xs[i + BEHIND], sums[i], c));
        if (i < last) *y = result;
    }
}
