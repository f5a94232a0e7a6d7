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

// Division by a run-time value through its reciprocal, floor((2^64 - 1) / value).
struct Divisor {
    Index value;
    unsigned long long reciprocal;

    DEVICE Index divide(Index number, Index& remainder) const {
        Index quotient = __umul64hi(number, reciprocal);
        remainder = number - quotient * value;
        if (remainder >= value) {
            remainder -= value;
            ++quotient;
        }
        return quotient;
    }
};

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

// value / d^beta, for d >= 0.
DEVICE float normalise(float value, float d, float log2_d, float beta) {
    const float exponent = -beta * log2_d;
    // A large exponent has too few fraction bits left for FLOAT32's bound.
    if (!HALF && fabsf(exponent) > 16.0f) return divide_by_power(value, d, beta);
    return value * fast_exp2(exponent);
}

DEVICE float normalise(float value, float sum, const Coefficients& c) {
    const float d = fmaf(c.scale, sum, c.bias);
    return normalise(value, d, fast_log2(d), c.beta);
}
