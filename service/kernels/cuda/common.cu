// Prefixed to every kernel. It includes no header, so NVRTC alone can compile it.
// Sizes are run-time values: a new shape never causes a compile.

#pragma nv_diag_suppress 177  // not every variant uses every helper

typedef long long Index;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

#if HALF
typedef unsigned short Element;

DEVICE float widen(Element bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE Element narrow(float value) {
    Element bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#else
typedef float Element;

DEVICE float widen(Element value) { return value; }
DEVICE Element narrow(float value) { return value; }
#endif

// Elements in the widest access, 16 bytes.
constexpr int VECTOR = 16 / sizeof(Element);

template <int BYTES> struct Word;
template <> struct Word<2> { typedef unsigned short type; };
template <> struct Word<4> { typedef unsigned type; };
template <> struct Word<8> { typedef uint2 type; };
template <> struct Word<16> { typedef uint4 type; };

// N neighbouring elements, moved by one aligned access.
template <int N> union Pack {
    typedef typename Word<N * sizeof(Element)>::type Bits;
    Bits bits;
    Element at[N];

    DEVICE void clear() { bits = Bits(); }
    DEVICE void load(const Element* from) { bits = *reinterpret_cast<const Bits*>(from); }
    DEVICE void store(Element* to) const { *reinterpret_cast<Bits*>(to) = bits; }
};

DEVICE Index high_product(Index a, unsigned long long b) { return __umul64hi(a, b); }
DEVICE int high_product(int a, unsigned b) { return __umulhi(a, b); }

// Division by a run-time value through its reciprocal: the largest Unsigned over the value.
template <typename Signed, typename Unsigned> struct Reciprocal {
    Signed value;
    Unsigned reciprocal;

    DEVICE Signed divide(Signed number, Signed& remainder) const {
        Signed quotient = high_product(number, reciprocal);
        remainder = number - quotient * value;
        if (remainder >= value) {
            remainder -= value;
            ++quotient;
        }
        return quotient;
    }
};
typedef Reciprocal<Index, unsigned long long> Divisor;
typedef Reciprocal<int, unsigned> SmallDivisor;

struct Coefficients {
    double wide_scale, wide_bias;
    float scale, bias, beta;
    float slope;  // 2 * Alpha * Beta / LocalSize
};

DEVICE float fast_log2(float value) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

DEVICE float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

__device__ __noinline__ float divide_by_power(float value, float d, float beta) {
    return value / powf(d, beta);
}

// results[i] = values[i] / d[i]^beta, for d >= 0. Returns the largest magnitude of log2(d).
template <int COUNT>
DEVICE float divide_by_powers(const float* values, const float* d, float* results, float beta) {
    float largest_log = 0;
    UNROLL for (int i = 0; i < COUNT; ++i) {
        const float log2_d = fast_log2(d[i]);
        largest_log = fmaxf(largest_log, fabsf(log2_d));
        results[i] = values[i] * fast_exp2(-beta * log2_d);
    }
    // A large exponent has too few fraction bits left for FLOAT32's bound.
    if (!HALF && largest_log * fabsf(beta) > 16.0f) {
        UNROLL for (int i = 0; i < COUNT; ++i) results[i] = divide_by_power(values[i], d[i], beta);
    }
    return largest_log;
}

template <int COUNT>
DEVICE void normalise(const float* values, const float* sums, float* results, const Coefficients& c) {
    float d[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) d[i] = fmaf(c.scale, sums[i], c.bias);
    divide_by_powers<COUNT>(values, d, results, c.beta);
}

// A distance along an axis, cut down to what a thread can see so that it fits an int.
DEVICE int nearby(Index distance) { return (int)min(distance, (Index)1024); }
