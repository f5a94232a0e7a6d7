// A square window over the two fastest axes: the spatial region of NCHW, in one pass.
// The tensor is treated as one tall image, and cut into strips of ROWS rows that may span planes.
// A thread sums down a pair of columns of a strip in registers, and across through shared memory.
// With a RAGGED (odd) width, the last pair has one column, and only even rows are aligned.
// Stores of narrow rows would often cover only part of a 32-byte sector, so a GATHERED block takes
// whole strips and writes them as one run. In other blocks, the threads at each end only supply
// sums to their neighbours.

constexpr int TALL = ROWS + HALO;
constexpr int LEFT = (BEHIND + 1) / 2, RIGHT = (AHEAD + 1) / 2;  // the halo, in pairs

struct Strip {
    int stride, first, last;
    bool paired;

    template <bool INTERIOR> DEVICE void load(float (*xs)[TALL], const Element* from) const {
        from -= BEHIND * (Index)stride;
        UNROLL for (int row = -BEHIND; row < ROWS + AHEAD; ++row, from += stride) {
            Pack<2> pair;
            pair.clear();
            const bool packed = INTERIOR && !(RAGGED && row % 2);
            if (packed) {
                pair.load(from);
            } else if (INTERIOR || (row >= first && row < last)) {
                pair.at[0] = from[0];
                if (INTERIOR || paired) pair.at[1] = from[1];
            }
            UNROLL for (int i = 0; i < 2; ++i) xs[i][BEHIND + row] = packed ? pair.value(i) : widen(pair.at[i]);
        }
    }

    template <bool INTERIOR> DEVICE void store(const float (*ys)[ROWS], Element* to) const {
        UNROLL for (int row = 0; row < ROWS; ++row, to += stride) {
            Pack<2> pair;
            UNROLL for (int i = 0; i < 2; ++i) pair.at[i] = narrow(ys[i][row]);
            const bool inside = INTERIOR || row < last, whole = paired && !(RAGGED && row % 2);
            if (inside && whole) pair.store(to);
            if (inside && !whole) to[0] = pair.at[0];
            if (inside && !whole && paired) to[1] = pair.at[1];
        }
    }

    DEVICE void redo_all(Element* results, const Element* x, Index origin, const Coefficients& c,
                         const Region& region) const {
        NO_UNROLL for (int i = 0; i < 2 * min(last, ROWS); i += paired ? 1 : 2) {
            const Index offset = (Index)(i / 2) * stride + i % 2;
            redo(results[offset], x, x, origin + offset, c, region);
        }
    }
};

// Sets bit i if row i of a thread's TALL rows starts a plane. The strip is at row `top` of a plane.
DEVICE unsigned find_seams(int top, int height) {
    unsigned seams = 0;
    NO_UNROLL for (int i = BEHIND - top; i >= 0; i -= height) seams |= 1u << i;
    NO_UNROLL for (int i = BEHIND - top + height; i < TALL; i += height) seams |= 1u << i;
    return seams;
}

DEVICE float sum_down(const float* x, int centre, unsigned seams) {
    float sum = begin_sum<true>(x[centre]);
    UNROLL for (int k = -BEHIND; k <= AHEAD; ++k) {
        const unsigned between = k < 0 ? ((1u << -k) - 1) << (centre + k + 1)
                                       : ((1u << k) - 1) << (centre + 1);
        const float more = fmaf(x[centre + k], x[centre + k], sum);
        if (k) sum = seams & between ? sum : more;
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
planes(const Element* __restrict__ x, const Element* __restrict__, Element* __restrict__ y,
       Coefficients c, Region region, int total_rows, int width, int productive, SmallDivisor height,
       SmallDivisor pairs) {
    // Four rows of each column's sums. The extra slot holds the zeros beyond a row's ends.
    __shared__ float4 exchange[ROWS / 4][2][THREADS + 1];
    const int lane = threadIdx.x;
    const int place = blockIdx.x * productive + lane - (GATHERED ? 0 : LEFT);
    int left, top;
    const int row = pairs.divide(max(place, 0), left) * ROWS, right = pairs.value - 1 - left;
    height.divide(row, top);
    const Strip strip = {width, -row, total_rows - row, !RAGGED || right > 0};
    const Index origin = (Index)row * width + 2 * left;
    const bool interior = strip.first <= -BEHIND && strip.last > ROWS + AHEAD;

    float xs[2][TALL], sums[2][ROWS], ys[2][ROWS];
    if (interior) strip.load<true>(xs, x + origin);
    else strip.load<false>(xs, x + origin);
    const unsigned seams = find_seams(top, height.value);
    UNROLL for (int i = 0; i < ROWS; ++i) {
        UNROLL for (int j = 0; j < 2; ++j) sums[j][i] = sum_down(xs[j], BEHIND + i, seams);
        if (!strip.paired) sums[1][i] = 0;
    }
    UNROLL for (int i = 0; i < ROWS; i += 4) {
        UNROLL for (int j = 0; j < 2; ++j)
            exchange[i / 4][j][lane] = make_float4(sums[j][i], sums[j][i + 1], sums[j][i + 2], sums[j][i + 3]);
    }
    if (lane < ROWS / 2) exchange[lane / 2][lane % 2][THREADS] = make_float4(0, 0, 0, 0);
    __syncthreads();
    if (!GATHERED && (lane < LEFT || lane >= THREADS - RIGHT)) return;
    const int reach = GATHERED ? min(right, THREADS - 1 - lane) : right;

    UNROLL for (int i = 0; i < ROWS; i += 4) {
        float across[4][HALO + 2];
        UNROLL for (int column = -BEHIND; column < AHEAD + 2; ++column) {
            const int k = column >> 1, j = column & 1, at = BEHIND + column;
            const float4 four = k ? exchange[i / 4][j][-k > left || k > reach ? THREADS : lane + k]
                                  : make_float4(sums[j][i], sums[j][i + 1], sums[j][i + 2], sums[j][i + 3]);
            across[0][at] = four.x, across[1][at] = four.y, across[2][at] = four.z, across[3][at] = four.w;
        }
        UNROLL for (int j = 0; j < 4; ++j) {
            float both[2];
            window_sums<2, false>(across[j], both);
            sums[0][i + j] = both[0], sums[1][i + j] = both[1];
        }
    }
    bool in_range = normalise<ROWS>(xs[0] + BEHIND, sums[0], ys[0], ROWS, c);
    in_range &= normalise<ROWS>(xs[1] + BEHIND, sums[1], ys[1], ROWS, c);
#if GATHERED
    static_assert(ROWS % VECTOR == 0, "every run must start on a whole piece");
    __shared__ __align__(16) Element tile[2 * ROWS * THREADS];
    const int run = pairs.divide(productive, top) * ROWS * width;
    const Index start = (Index)blockIdx.x * run;
    if (lane < productive) {
        Element* results = tile + (int)(origin - start);
        strip.store<true>(ys, results);
        if (!in_range) strip.redo_all(results, x, origin, c, region);
    }
    __syncthreads();
    const int count = min((Index)run, (Index)total_rows * width - start);
    y += start;
    UNROLL for (int turn = 0; turn < 2 * ROWS * THREADS; turn += THREADS * VECTOR) {
        const int at = turn + lane * VECTOR;
        if (at + VECTOR > count) break;
        Pack<VECTOR> piece;
        piece.load(tile + at);
        piece.store(y + at);
    }
    if (lane < count % VECTOR) y[count - 1 - lane] = tile[count - 1 - lane];
#else
    if (interior) strip.store<true>(ys, y + origin);
    else strip.store<false>(ys, y + origin);
    if (!in_range) strip.redo_all(y + origin, x, origin, c, region);
#endif
}
