// The general path: any window, region and coefficients, as one sweep for each windowed axis.
// A long window costs a constant number of loads and never subtracts. For ROWS neighbouring outputs
// it is a suffix of one chunk, a core of whole chunks that they share, and a prefix of what follows.
// The cores are window sums of the chunks' totals: the same problem, ROWS times smaller.

#if WIDE || GRADIENT  // the gradient's terms can leave float32's range when the result does not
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
    if (WIDE) return value / pow(c.wide_bias + c.wide_scale * sum, (double)c.beta);
    return normalise(value, (float)sum, c);
}

struct Sink {
    const Element *x, *g;
    Element* y;
    Real *sums, *leads;
    Index stage;

    DEVICE void put(Index i, Real sum, const Coefficients& c) const {
        if (stage == KEEP) {
            sums[i] = sum;
        } else if (!GRADIENT) {
            y[i] = narrow(scaled(widen(__ldg(x + i)), sum, c));
        } else if (stage == TERMS) {
            const Real lead = scaled(widen(__ldg(g + i)), sum, c);
            leads[i] = lead;
            sums[i] = lead * widen(__ldg(x + i)) / (c.wide_bias + c.wide_scale * sum);
        } else {
            y[i] = narrow(leads[i] - 2 * c.wide_scale * c.beta * widen(__ldg(x + i)) * sum);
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

    DEVICE Real operator[](Index at) const {
        return (unsigned long long)at < length ? term(__ldg(start + at * stride)) : 0;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
short_windows(const Source* __restrict__ source, Sink sink, Coefficients c, Index threads,
              Divisor length, Divisor inner, Index behind, Index ahead) {
    if (thread_index() >= threads) return;
    const Place place(thread_index(), length, inner);
    const int before = min(behind, place.step), after = min(ahead, length.value - 1 - place.step);
    const Source* from = source + place.index - before * inner.value;
    Real sum = 0;
    for (int k = -before; k <= after; ++k, from += inner.value) sum += term(*from);
    sink.put(place.index, sum, c);
}

// Chunk j starts where the window of output j * ROWS does.
extern "C" __global__ void __launch_bounds__(THREADS)
chunk_totals(const Source* __restrict__ source, Real* __restrict__ totals, Index threads,
             Index length, Divisor chunks, Divisor inner, Index behind) {
    if (thread_index() >= threads) return;
    const Place place(thread_index(), chunks, inner);
    const Line line = {source + place.outer * length * inner.value + place.pixel, length, inner.value};
    double total = 0;
    UNROLL for (int i = 0; i < ROWS; ++i) total += line[place.step * ROWS - behind + i];
    totals[place.index] = total;
}

extern "C" __global__ void __launch_bounds__(THREADS)
long_windows(const Source* __restrict__ source, const Real* __restrict__ cores, Sink sink,
             Coefficients c, Index threads, Index length, Divisor groups, Divisor inner,
             Index chunks, Index behind, Index window) {
    if (thread_index() >= threads) return;
    const Place place(thread_index(), groups, inner);
    const Index stride = inner.value, base = place.outer * length * stride + place.pixel;
    const Line line = {source + base, length, stride};
    const Index at = place.step * ROWS, start = at - behind, end = start + window;
    const Index next = place.step + 1;

    Real sums[ROWS], suffix = 0, prefix = 0;
    const Real core = next < chunks ? cores[(place.outer * chunks + next) * stride + place.pixel] : 0;
    UNROLL for (int i = ROWS - 1; i >= 0; --i) sums[i] = suffix += line[start + i];
    UNROLL for (int i = 1; i < ROWS; ++i) if (i <= window % ROWS) prefix += line[end - i];
    UNROLL for (int i = 0; i < ROWS; ++i) {
        sums[i] = (sums[i] + prefix) + core;
        if (i + 1 < ROWS) prefix += line[end + i];
    }
    UNROLL for (int i = 0; i < ROWS; ++i)
        if (at + i < length) sink.put(base + (at + i) * stride, sums[i], c);
}
