// Prefixed to every kernel. It includes no header, so NVRTC alone can compile it.
// Sizes are run-time arguments, so one compiled variant serves many shapes.

#pragma nv_diag_suppress 177  // not every variant uses every helper

typedef long long Index;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

__device__ constexpr int max_of(int a, int b) { return a > b ? a : b; }

#if FLOAT16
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
#elif BFLOAT16
typedef unsigned short Element;

DEVICE float widen(Element bits) { return __uint_as_float((unsigned)bits << 16); }

DEVICE Element narrow(float value) {
#if __CUDA_ARCH__ >= 800
    Element bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties to even
#endif
}
#elif FLOAT32
typedef float Element;

DEVICE float widen(Element value) { return value; }
DEVICE Element narrow(float value) { return value; }
#else
#error "This data type has no Element, widen or narrow."
#endif

#if NEEDS_FLOAT64  // a large Beta would magnify float32's rounding
typedef double Sum;

// A cast would spend an instruction on flushing subnormal numbers.
DEVICE Sum to_sum(float value) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
}
#else
typedef float Sum;

DEVICE Sum to_sum(float value) { return value; }
#endif

// Elements in the widest access, 16 bytes.
constexpr int VECTOR = 16 / sizeof(Element);

// An element in a register of its own. With a 16-bit type, the compiler would spend instructions on
// packing two elements into one register.
#if FLOAT32
typedef float Loaded;
#else
typedef unsigned Loaded;
#endif

// A warp's 16-bit loads are only 64 bytes, so L2 is asked to fetch ahead for its neighbours.
DEVICE Loaded fetch(const Element* from) {
#if !FLOAT32 && __CUDA_ARCH__ >= 800
    Loaded bits;
    asm volatile("ld.global.nc.L2::256B.u16 %0, [%1];" : "=r"(bits) : "l"(from));
    return bits;
#else
    return *from;
#endif
}

// Moves a pointer on by some rows, in one instruction. With plain arithmetic, the compiler would
// keep a 64-bit offset for every row.
template <typename T> DEVICE T* advance(T* pointer, int rows, int row_bytes) {
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(rows), "r"(row_bytes));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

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

    DEVICE float value(int i) const {
        if constexpr (BFLOAT16 && N > 1) {  // one instruction, where `widen` would take two
            const unsigned two = reinterpret_cast<const unsigned*>(&bits)[i / 2];
            return __uint_as_float(i % 2 ? two & 0xffff0000 : two << 16);
        } else {
            return widen(at[i]);
        }
    }

    DEVICE void clear() { bits = Bits(); }
    DEVICE void load(const Element* from) { bits = *reinterpret_cast<const Bits*>(from); }
    DEVICE void store(Element* to) const { *reinterpret_cast<Bits*>(to) = bits; }
};

DEVICE Index high_product(Index a, unsigned long long b) { return __umul64hi(a, b); }
DEVICE int high_product(int a, unsigned b) { return __umulhi(a, b); }

// Divides by a run-time value by multiplying by `reciprocal`, which is max(Unsigned) / value.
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

// Clamps a distance along an axis so that it fits an int. No thread looks further than the limit.
DEVICE int nearby(Index distance) { return (int)min(distance, (Index)1024); }
