// The general path: any window, region and coefficients, as one sweep for each windowed axis.
// A long window costs a constant number of loads and never subtracts. For ROWS neighbouring outputs
// it is a suffix of one chunk, a core of whole chunks that they share, and a prefix of what follows.
// The cores are window sums of the chunks' totals: the same problem, ROWS times smaller.

#if NEEDS_FLOAT64 || GRADIENT  // the gradient's terms can leave float32's range when the result does not
typedef double Real;
#else
typedef float Real;
#endif

#if SQUARES  // the first sweep reads the tensor itself
typedef Element Source;
DEVICE Real term(Source source) { return (Real)widen(source) * widen(source); }
#else
typedef Real Source;
DEVICE Real term(Source source) { return source; }
#endif

// What becomes of a finished sum.
enum Stage { KEEP, OUTPUT, TERMS, OUTPUT_GRADIENT };

DEVICE Real scaled(float value, Real sum, const Coefficients& c) {
    if (NEEDS_FLOAT64 && GRADIENT) return divide_by_wide_power(value, c.wide_bias + c.wide_scale * sum, c.beta);
    const Sum rounded = sum;
    float result;
    normalise<1>(&value, &rounded, &result, c);
    return result;
}

struct Sink {
    const Element *x, *g;
    Element* y;
    Real *sums, *leads;
    Index stage;

    // Takes the first `count` of COUNT sums, which belong at start, start + stride and so on.
    template <int COUNT>
    DEVICE void put(Index start, Index stride, int count, const Real* finished,
                    const Coefficients& c) const {
        float xs[COUNT];
        Index at = start;
        if (stage != KEEP) {
            UNROLL for (int i = 0; i < COUNT; ++i, at += stride)
                xs[i] = widen(i < count ? __ldg(x + at) : 0);
        }
        at = start;
        UNROLL for (int i = 0; i < COUNT; ++i, at += stride) {
            if (i >= count) break;
            const Real sum = finished[i];
            if (stage == KEEP) {
                sums[at] = sum;
            } else if (!GRADIENT) {
                y[at] = narrow(scaled(xs[i], sum, c));
            } else if (stage == TERMS) {
                const Real lead = leads[at] = scaled(widen(__ldg(g + at)), sum, c);
                sums[at] = lead * xs[i] / (c.wide_bias + c.wide_scale * sum);
            } else {
                y[at] = narrow(leads[at] - 2 * c.wide_scale * c.beta * xs[i] * sum);
            }
        }
    }
};

// A thread's place in an (outer, steps, inner) array.
struct Place {
    Index index, outer, step, pixel;

    DEVICE Place(Index index, const Divisor& steps, const Divisor& inner) : index(index) {
        outer = steps.divide(inner.divide(index, pixel), step);
    }
};

DEVICE Index thread_index() { return (Index)blockIdx.x * THREADS + threadIdx.x; }

// One line of the source, which reads as 0 past its ends.
struct Line {
    const Source* start;
    Index length, stride;

    // Reads the first `wanted` of COUNT values from `at` on. The others are 0.
    template <int COUNT> DEVICE void read(Real* values, Index at, int wanted) const {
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

    DEVICE Group(const Source* source, Index length, const Divisor& groups, const Divisor& inner)
        : place(thread_index(), groups, inner),
          base(place.outer * length * inner.value + place.pixel),
          at(place.step * ROWS),
          line{source + base, length, inner.value} {}

    DEVICE void finish(const Real* sums, const Sink& sink, const Coefficients& c) const {
        sink.put<ROWS>(base + at * line.stride, line.stride, nearby(line.length - at), sums, c);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
short_windows(const Source* __restrict__ source, Sink sink, Coefficients c, Index threads,
              Index length, Divisor groups, Divisor inner, Index behind, Index window) {
    if (thread_index() >= threads) return;
    const Group group(source, length, groups, inner);
    Real values[3 * ROWS], sums[ROWS] = {};
    group.line.read<3 * ROWS - 1>(values, group.at - behind, (int)window + ROWS - 1);
    UNROLL for (int k = 0; k < 2 * ROWS; ++k) {
        if (k >= (int)window) break;
        UNROLL for (int i = 0; i < ROWS; ++i) sums[i] += values[i + k];
    }
    group.finish(sums, sink, c);
}

// Chunk j starts where the window of output j * ROWS does.
extern "C" __global__ void __launch_bounds__(THREADS)
chunk_totals(const Source* __restrict__ source, Real* __restrict__ totals, Index threads,
             Index length, Divisor chunks, Divisor inner, Index behind) {
    if (thread_index() >= threads) return;
    const Group group(source, length, chunks, inner);
    Real values[ROWS];
    group.line.read<ROWS>(values, group.at - behind, ROWS);
    UNROLL for (int step = ROWS / 2; step; step /= 2) {
        UNROLL for (int i = 0; i < step; ++i) values[i] += values[i + step];
    }
    totals[group.place.index] = values[0];
}

extern "C" __global__ void __launch_bounds__(THREADS)
long_windows(const Source* __restrict__ source, const Real* __restrict__ cores, Sink sink,
             Coefficients c, Index threads, Index length, Divisor groups, Divisor inner,
             Index behind, Index window, Index chunks) {
    if (thread_index() >= threads) return;
    const Group group(source, length, groups, inner);
    const Place& place = group.place;
    const Index start = group.at - behind, next = place.step + 1;
    const int odd = window & (ROWS - 1);

    Real sums[ROWS], between[ROWS], following[ROWS], prefix = 0;
    group.line.read<ROWS>(sums, start, ROWS);
    group.line.read<ROWS - 1>(between, start + window - odd, odd);
    group.line.read<ROWS - 1>(following, start + window, ROWS);
    const Real core = next < chunks ? cores[(place.outer * chunks + next) * inner.value + place.pixel] : 0;
    UNROLL for (int i = ROWS - 2; i >= 0; --i) sums[i] += sums[i + 1], prefix += between[i];
    UNROLL for (int i = 0; i < ROWS; ++i) {
        sums[i] = (sums[i] + prefix) + core;
        if (i + 1 < ROWS) prefix += following[i];
    }
    group.finish(sums, sink, c);
}

// Window sums of `lines` lines in shared memory. Line i starts at i / run * run_stride + i % run.
// A thread takes one window-sized block of outputs: each is a suffix of one stretch of the line
// plus a prefix of the next.
DEVICE void sum_resident(const Real* values, Real* sums, int lines, int run, int run_stride,
                         int length, int stride, int behind, int ahead) {
    const int window = behind + ahead + 1, items = lines * ((length + window - 1) / window);
    for (int item = threadIdx.x; item < items; item += THREADS) {
        const int line = item % lines, start = line / run * run_stride + line % run;
        const int first = item / lines * window, last = min(first + window, length) - 1;
        const Real* __restrict__ from = values + start;
        Real* __restrict__ to = sums + start;
        double running = 0;
        for (int at = max(last - behind + 1, 0); at < min(first + ahead + 1, length); ++at)
            running += from[at * stride];
        int at = last;
        for (; at >= max(first, behind); --at) to[at * stride] = running += from[(at - behind) * stride];
        for (const Real rest = running; at >= first; --at) to[at * stride] = rest;
        running = 0;
        for (at = first + 1; at <= last && at + ahead < length; ++at)
            to[at * stride] += (Real)(running += from[(at + ahead) * stride]);
        if (running != 0) {
            for (const Real rest = running; at <= last; ++at) to[at * stride] += rest;
        }
    }
    __syncthreads();
}

// The contiguous axis, and the one before it if `height` is more than 1, in shared memory.
// A block takes `block_rows` rows, which are whole planes.
extern "C" __global__ void __launch_bounds__(THREADS)
resident(const Source* __restrict__ source, Sink sink, Coefficients c, Index total_rows,
         Index block_rows, Index width, Index left, Index right, Index height, Index up, Index down) {
    extern __shared__ Real buffers[];
    const int columns = width, pitch = columns | 1;  // an odd pitch spreads rows over the banks
    const int rows = min(block_rows, total_rows - blockIdx.x * block_rows), count = rows * columns;
    const Index origin = blockIdx.x * block_rows * width;
    // i / columns for the small i of one tile, where padding moves each row on by one.
    const unsigned reciprocal = pitch == columns ? 0 : 0xFFFFFFFFu / columns + 1;
    Real *values = buffers, *sums = buffers + rows * pitch;
    source += origin;
    for (int start = threadIdx.x; start < count; start += ROWS * THREADS) {
        Real loaded[ROWS];
        UNROLL for (int i = 0, at = start; i < ROWS; ++i, at += THREADS)
            loaded[i] = at < count ? term(__ldg(source + at)) : 0;
        UNROLL for (int i = 0, at = start; i < ROWS; ++i, at += THREADS)
            if (at < count) values[at + __umulhi(at, reciprocal)] = loaded[i];
    }
    __syncthreads();
    sum_resident(values, sums, rows, 1, pitch, columns, 1, left, right);
    if (height > 1) {
        sum_resident(sums, values, count / (int)height, columns, height * pitch, height, pitch, up, down);
        sums = values;
    }
    for (int start = threadIdx.x; start < count; start += ROWS * THREADS) {
        Real finished[ROWS];
        UNROLL for (int i = 0, at = start; i < ROWS; ++i, at += THREADS)
            finished[i] = at < count ? sums[at + __umulhi(at, reciprocal)] : 0;
        sink.put<ROWS>(origin + start, THREADS, (count - start + THREADS - 1) / THREADS, finished, c);
    }
}
