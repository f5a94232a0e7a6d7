// The general path: any window, region and coefficients, as one sweep for each windowed axis.
// A long window costs a constant number of loads and never subtracts. Each line is cut into chunks
// of ROWS elements. A window is then a suffix of one chunk, a core of whole chunks, and a prefix of
// what follows. ROWS neighbouring outputs share one core. The cores are window sums of the chunks'
// totals, which is the same problem, ROWS times smaller.
//
// Recomputing one element in float64 would cost a whole window. So the float32 sweeps only set a
// flag if a value is out of range. The float64 sweeps run next, and exit at once if it is not set.

#if SQUARES  // the first sweep reads the tensor itself
typedef Element Source;
DEVICE Sum term(Source source) { return (Sum)widen(source) * widen(source); }
#else
typedef Sum Source;
DEVICE Sum term(Source source) { return source; }
#endif

// The range checks would otherwise take so many registers that fewer blocks fit a multiprocessor.
constexpr int MIN_BLOCKS = NEEDS_FLOAT64 || GRADIENT || __CUDA_ARCH__ < 800 ? 0 : 10;

// The items of one launch. An item is a thread's work, or in `resident` a block's. A float32 launch
// has a grid that covers every item. A float64 launch loops over them, so that its grid can be
// small, and exit quickly if the flag is not set.
struct Work {
    Index items;
    int* out_of_range;  // the flag, or null if the plan runs only in float64

    DEVICE bool repeats() const { return NEEDS_FLOAT64 && out_of_range; }

    template <int PER_BLOCK, typename Body> DEVICE void for_each(Body body) const {
        if (repeats() && !*out_of_range) return;
        const Index first = (Index)blockIdx.x * PER_BLOCK + threadIdx.x % PER_BLOCK;
        for (Index item = first; item < items; item += (Index)gridDim.x * PER_BLOCK) {
            body(item);
            if (!NEEDS_FLOAT64) return;
        }
    }
};

// What becomes of a finished sum.
enum Stage { KEEP, OUTPUT, TERMS };

struct Sink {
    const Element *x, *g;
    Element* y;
    Sum *sums, *leads;
    Index stage;

    // Takes the first `count` of ROWS sums, which belong at start, start + stride and so on.
    DEVICE void put(Index start, Index stride, int count, const Sum* finished, const Work& work,
                    const Coefficients& c) const {
        const auto each = [&](auto body) {
            Index at = start;
            UNROLL for (int i = 0; i < ROWS; ++i, at += stride) if (i < count) body(i, at);
        };
        if (stage == KEEP) return each([&](int i, Index at) { sums[at] = finished[i]; });
        Element x_bits[ROWS] = {}, g_bits[ROWS] = {};
        Sum own_leads[ROWS] = {};
        each([&](int i, Index at) { x_bits[i] = __ldg(x + at); });
        if (GRADIENT && stage == TERMS) each([&](int i, Index at) { g_bits[i] = __ldg(g + at); });
        if (GRADIENT && stage == OUTPUT) each([&](int i, Index at) { own_leads[i] = __ldg(leads + at); });
        float xs[ROWS], gs[ROWS], ys[ROWS];
        UNROLL for (int i = 0; i < ROWS; ++i) xs[i] = widen(x_bits[i]), gs[i] = widen(g_bits[i]);
        if (GRADIENT && stage == TERMS) {
            Sum terms[ROWS];
            gradient_terms<ROWS>(xs, gs, finished, own_leads, terms, c);
            return each([&](int i, Index at) { leads[at] = own_leads[i], sums[at] = terms[i]; });
        }
        const bool in_range = GRADIENT ? gradient_results<ROWS>(xs, own_leads, finished, ys, count, c)
                                       : normalise<ROWS>(xs, finished, ys, count, c);
        if (!in_range) *work.out_of_range = 1;
        each([&](int i, Index at) {
            if (!work.repeats() || !float32_sufficed(y[at], finished[i], c)) y[at] = narrow(ys[i]);
        });
    }
};

// A thread's place in an (outer, steps, inner) array.
struct Place {
    Index outer, step, pixel;

    DEVICE Place(Index index, const Divisor& steps, const Divisor& inner) {
        outer = steps.divide(inner.divide(index, pixel), step);
    }
};

// One line of the source, which reads as 0 past its ends.
struct Line {
    const Source* start;
    Index length, stride;

    // Reads the first `wanted` of COUNT values from `at` on. The others are 0.
    template <int COUNT> DEVICE void read(Sum* values, Index at, int wanted) const {
        const int first = nearby(max(-at, (Index)0));
        const int last = min(wanted, nearby(max(length - at, (Index)0)));
        const unsigned mask = first < last ? (1u << last) - (1u << first) : 0;
        const Source* from = start + at * stride;
        UNROLL for (int i = 0; i < COUNT; ++i, from += stride)
            values[i] = term(mask >> i & 1 ? __ldg(from) : 0);
    }
};

// A thread's ROWS outputs, starting at `at` on its line.
struct Group {
    Place place;
    Index base, at;
    Line line;

    DEVICE Group(Index thread, const Source* source, Index length, const Divisor& groups, const Divisor& inner)
        : place(thread, groups, inner),
          base(place.outer * length * inner.value + place.pixel),
          at(place.step * ROWS),
          line{source + base, length, inner.value} {}

    DEVICE void finish(const Sum* sums, const Sink& sink, const Work& work, const Coefficients& c) const {
        sink.put(base + at * line.stride, line.stride, nearby(line.length - at), sums, work, c);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
short_windows(Work work, const Source* __restrict__ source, Sink sink, Coefficients c, Index length,
              Divisor groups, Divisor inner, Index behind, Index window) {
    work.for_each<THREADS>([&](Index thread) {
        const Group group(thread, source, length, groups, inner);
        Sum values[3 * ROWS], sums[ROWS] = {};
        group.line.read<3 * ROWS - 1>(values, group.at - behind, (int)window + ROWS - 1);
        UNROLL for (int k = 0; k < 2 * ROWS; ++k) {
            if (k >= (int)window) break;
            UNROLL for (int i = 0; i < ROWS; ++i) sums[i] += values[i + k];
        }
        group.finish(sums, sink, work, c);
    });
}

// Chunk j starts where the window of output j * ROWS does.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
chunk_totals(Work work, const Source* __restrict__ source, Sum* __restrict__ totals, Index length,
             Divisor chunks, Divisor inner, Index behind) {
    work.for_each<THREADS>([&](Index thread) {
        const Group group(thread, source, length, chunks, inner);
        Sum values[ROWS];
        group.line.read<ROWS>(values, group.at - behind, ROWS);
        UNROLL for (int step = ROWS / 2; step; step /= 2) {
            UNROLL for (int i = 0; i < step; ++i) values[i] += values[i + step];
        }
        totals[thread] = values[0];
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
long_windows(Work work, const Source* __restrict__ source, const Sum* __restrict__ cores, Sink sink,
             Coefficients c, Index length, Divisor groups, Divisor inner, Index behind, Index window,
             Index chunks) {
    work.for_each<THREADS>([&](Index thread) {
        const Group group(thread, source, length, groups, inner);
        const Place& place = group.place;
        const Index start = group.at - behind, next = place.step + 1;
        const int odd = window & (ROWS - 1);

        Sum sums[ROWS], between[ROWS], following[ROWS], prefix = 0;
        group.line.read<ROWS>(sums, start, ROWS);
        group.line.read<ROWS - 1>(between, start + window - odd, odd);
        group.line.read<ROWS - 1>(following, start + window, ROWS);
        const Sum core = next < chunks ? cores[(place.outer * chunks + next) * inner.value + place.pixel] : 0;
        UNROLL for (int i = ROWS - 2; i >= 0; --i) sums[i] += sums[i + 1], prefix += between[i];
        UNROLL for (int i = 0; i < ROWS; ++i) {
            sums[i] = (sums[i] + prefix) + core;
            if (i + 1 < ROWS) prefix += following[i];
        }
        group.finish(sums, sink, work, c);
    });
}

// Window sums of `lines` lines in shared memory. Line i starts at i / run * run_stride + i % run.
// A thread takes one window-sized block of outputs: each is a suffix of one stretch of the line
// plus a prefix of the next.
template <typename Running>
DEVICE void sum_resident(const Sum* values, Sum* sums, int lines, int run, int run_stride,
                         int length, int stride, int behind, int ahead) {
    const int window = behind + ahead + 1, items = lines * ((length + window - 1) / window);
    for (int item = threadIdx.x; item < items; item += THREADS) {
        const int line = item % lines, start = line / run * run_stride + line % run;
        const int first = item / lines * window, last = min(first + window, length) - 1;
        const Sum* __restrict__ from = values + start;
        Sum* __restrict__ to = sums + start;
        Running running = 0;
        for (int at = max(last - behind + 1, 0); at < min(first + ahead + 1, length); ++at)
            running += from[at * stride];
        int at = last;
        for (; at >= max(first, behind); --at) to[at * stride] = running += from[(at - behind) * stride];
        for (const Sum rest = running; at >= first; --at) to[at * stride] = rest;
        running = 0;
        for (at = first + 1; at <= last && at + ahead < length; ++at)
            to[at * stride] += (Sum)(running += from[(at + ahead) * stride]);
        if (running != 0) {
            for (const Sum rest = running; at <= last; ++at) to[at * stride] += rest;
        }
    }
    __syncthreads();
}

// The contiguous axis, and the one before it if `height` is more than 1, in shared memory.
// A block takes `block_rows` rows, which are whole planes.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
resident(Work work, const Source* __restrict__ source, Sink sink, Coefficients c, Index total_rows,
         Index block_rows, Index width, Index left, Index right, Index height, Index up, Index down) {
    extern __shared__ Sum buffers[];
    const int columns = width, pitch = columns | 1;  // an odd pitch spreads rows over the banks
    // __umulhi(i, reciprocal) is the padding before element i: i / columns, or 0 if there is none.
    // It is exact because i is small within one tile.
    const unsigned reciprocal = pitch == columns ? 0 : 0xFFFFFFFFu / columns + 1;
    // A long running sum would lose too much in float32.
    const bool long_window = NEEDS_FLOAT64 || max(left + right, up + down) >= 2 * ROWS;
    const auto sum = [&](auto... arguments) {
        long_window ? sum_resident<double>(arguments...) : sum_resident<float>(arguments...);
    };
    work.for_each<1>([&](Index block) {
        const int rows = min(block_rows, total_rows - block * block_rows), count = rows * columns;
        const Index origin = block * block_rows * width;
        Sum *values = buffers, *sums = buffers + rows * pitch;
        for (int start = threadIdx.x; start < count; start += ROWS * THREADS) {
            Sum loaded[ROWS];
            UNROLL for (int i = 0, at = start; i < ROWS; ++i, at += THREADS)
                loaded[i] = term(at < count ? __ldg(source + origin + at) : 0);
            UNROLL for (int i = 0, at = start; i < ROWS; ++i, at += THREADS)
                if (at < count) values[at + __umulhi(at, reciprocal)] = loaded[i];
        }
        __syncthreads();
        sum(values, sums, rows, 1, pitch, columns, 1, left, right);
        if (height > 1) {
            sum(sums, values, count / (int)height, columns, height * pitch, height, pitch, up, down);
            sums = values;
        }
        for (int start = threadIdx.x; start < count; start += ROWS * THREADS) {
            Sum finished[ROWS];
            UNROLL for (int i = 0, at = start; i < ROWS; ++i, at += THREADS)
                finished[i] = at < count ? sums[at + __umulhi(at, reciprocal)] : 0;
            sink.put(origin + start, THREADS, (count - start + THREADS - 1) / THREADS, finished, work, c);
        }
        if (NEEDS_FLOAT64) __syncthreads();  // before the next block's rows replace these
    });
}
