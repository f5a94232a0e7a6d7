// A window along the contiguous axis, such as the channels of NHWC. The tensor is one flat run.
// A thread takes a piece of WIDTH aligned elements, and loads its halo through L1 from the pieces
// on each side. The gradient gets its terms from neighbouring lanes, so a warp's outermost lanes
// (the FEEDERS) only supply terms, and write no results.

constexpr int REACH = max_of(BEHIND, AHEAD);
constexpr int SIDE = (REACH + WIDTH - 1) / WIDTH * WIDTH;
constexpr int FEEDERS = GRADIENT ? SIDE / WIDTH : 0;

// A thread's own piece and MARGIN elements on each side, of which `first` to `last - 1` exist.
template <int MARGIN> struct Line {
    Pack<WIDTH> pieces[2 * MARGIN / WIDTH + 1];
    const Element* from;
    int last;

    DEVICE Line(const Element* from, int first, int last) : from(from), last(last) {
        UNROLL for (int start = -MARGIN; start < WIDTH + MARGIN; start += WIDTH) {
            Pack<WIDTH>& piece = pieces[(MARGIN + start) / WIDTH];
            piece.clear();
            const bool exists = start < 0 ? start >= first : (start == 0 && !RAGGED) || start + WIDTH <= last;
            if (exists) piece.load(from + start);
        }
    }

    // This waits for the loads, so it is a separate step.
    DEVICE void unpack(float* values) const {
        UNROLL for (int i = 0; i < WIDTH + 2 * MARGIN; ++i) values[i] = pieces[i / WIDTH].value(i % WIDTH);
        if (RAGGED && last < WIDTH + MARGIN) {  // the tensor may end within a piece
            UNROLL for (int i = 0; i < WIDTH + MARGIN; ++i) if (i < last) values[MARGIN + i] = widen(from[i]);
        }
    }
};

DEVICE void store_line(const float* values, Element* to, int last) {
    Pack<WIDTH> piece;
    UNROLL for (int i = 0; i < WIDTH; ++i) piece.at[i] = narrow(values[i]);
    if (!RAGGED || last >= WIDTH) piece.store(to);
    else UNROLL for (int i = 0; i < WIDTH; ++i) if (i < last) to[i] = piece.at[i];
}

// A RAGGED row may end anywhere within a piece, so each tap of a window is tested.
// Bit 8 + i of `links` says that elements i and i + 1 are in one row.
DEVICE unsigned find_links(int before, int remaining, int length) {
    unsigned ends = 0x80 >> min(before, 8);
    NO_UNROLL for (int i = remaining - 1; i < WIDTH + REACH; i += length) ends |= 0x100 << i;
    return ~ends;
}

// Adds up values[i - BEFORE] to values[i + AFTER], or their squares, as far as they are linked.
template <int BEFORE, int AFTER, bool SQUARED>
DEVICE void linked_sums(const float* values, unsigned links, Sum* sums) {
    const auto add = [&](int k, unsigned inside) {
        UNROLL for (int i = 0; i < WIDTH; ++i) {
            const Sum more = add_to<SQUARED>(sums[i], values[i + k]);
            if (inside & 0x100 << i) sums[i] = more;
        }
    };
    UNROLL for (int i = 0; i < WIDTH; ++i) sums[i] = begin_sum<SQUARED>(values[i]);
    unsigned behind = ~0u, ahead = ~0u;
    UNROLL for (int k = 1; k <= BEFORE; ++k) add(-k, behind &= links << k);
    UNROLL for (int k = 1; k <= AFTER; ++k) add(k, ahead &= links >> (k - 1));
}

// Hides a value from the compiler, which would otherwise keep every tap's test for the second sum.
DEVICE unsigned opaque(unsigned value) { return __shfl_sync(~0u, value, threadIdx.x); }

// Fills in the terms on both sides of a thread's own, which start at terms[0].
DEVICE void share_terms(float* terms, int first, int last) {
    UNROLL for (int i = -AHEAD; i < WIDTH + BEHIND; ++i) {
        const int own = i & (WIDTH - 1), start = i - own;
        if (start == 0) continue;
        const float term = __shfl_sync(~0u, terms[own], threadIdx.x + start / WIDTH);
        terms[i] = RAGGED || (start < 0 ? start >= first : start < last) ? term : 0;
    }
}

// number % divisor. The divisor is at most 2^30, so the low 32 bits are enough.
DEVICE int small_remainder(Index number, const Divisor& divisor) {
    const unsigned value = divisor.value;
    const unsigned remainder = (unsigned)number - (unsigned)high_product(number, divisor.reciprocal) * value;
    return min(remainder, remainder - value);
}

extern "C" __global__ void __launch_bounds__(THREADS)
contiguous_axis(const Element* __restrict__ x, const Element* __restrict__ g, Element* __restrict__ y,
                Coefficients c, Region region, Index total, Divisor length) {
    const int lane = threadIdx.x % 32, feeders_before = (threadIdx.x / 32 * 2 + 1) * FEEDERS;
    constexpr int WRITERS = THREADS / 32 * (32 - 2 * FEEDERS);
    Index origin = ((Index)blockIdx.x * WRITERS + ((int)threadIdx.x - feeders_before)) * WIDTH;
    const bool writes = lane >= FEEDERS && lane < 32 - FEEDERS && origin < total;
    if (!GRADIENT && !writes) return;
    if (GRADIENT && (origin < 0 || origin >= total)) origin = 0;  // the shuffles need every lane
    const int before = small_remainder(origin, length), remaining = (int)length.value - before;
    const int first = RAGGED ? -nearby(origin) : -before, last = RAGGED ? nearby(total - origin) : remaining;

    float xs[WIDTH + 2 * SIDE], gs[WIDTH], ys[WIDTH];
    Sum sums[WIDTH];
    const Line<SIDE> x_line(x + origin, first, last);
    if (GRADIENT) Line<0>(g + origin, first, last).unpack(gs);
    x_line.unpack(xs);
    const unsigned links = RAGGED ? find_links(before, remaining, length.value) : 0;
    if (RAGGED) linked_sums<BEHIND, AHEAD, true>(xs + SIDE, links, sums);
    else window_sums<WIDTH, true>(xs + SIDE - BEHIND, sums);
#if GRADIENT
    float leads[WIDTH], terms[WIDTH + HALO];
    gradient_terms<WIDTH>(xs + SIDE, gs, sums, leads, terms + AHEAD, c);
    share_terms(terms + AHEAD, first, last);
    if (RAGGED) linked_sums<AHEAD, BEHIND, false>(terms + AHEAD, opaque(links), sums);
    else window_sums<WIDTH, false>(terms, sums);
    const bool in_range = gradient_results<WIDTH>(xs + SIDE, leads, sums, ys, WIDTH, c);
#else
    const bool in_range = normalise<WIDTH>(xs + SIDE, sums, ys, WIDTH, c);
#endif
    if (!writes) return;
    store_line(ys, y + origin, last);
    if (in_range) return;
    NO_UNROLL for (int i = 0; i < min(last, WIDTH); ++i) redo(y[origin + i], x, g, origin + i, c, region);
}
