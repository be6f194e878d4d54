// What generated code is made of: vectors of LANES floats or booleans, their maths, and the calls of runtime.cpp.
// Infinities and NaN come out as they do in PyTorch. Single numbers go to the C library, in double precision.
#pragma once
#define INLINE inline __attribute__((always_inline))

static_assert(sizeof(long) == 8, "Generated code takes a long for an int64.");
constexpr long LANES = VECTOR_LANES;
constexpr float INFINITE = __builtin_inff();
typedef float Floats __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int Mask __attribute__((vector_size(LANES * 4), aligned(4), may_alias));  // Each lane is 0 or -1.

enum Pairing { SINGLE, WITHIN_LINES, BETWEEN_LINES };
void pack(Pairing, bool turned, const float* from, long lines, long pitch, long length, long step, float* to, long to_pitch);
void multiply(bool bf16, long height, long width, long inner, const float* a, long a_down, long a_across,
              const float* b, long b_pitch, float* c, long c_pitch, bool add);
void sort_rows(const float* keys, long* order, long rows, long length, bool descending);
void in_parallel(void (*phase)(char**, char*, long), long shares, int threads, char** given, char* made);
void step(char** given, char* made);

// Where PyTorch would raise an error, the step goes on with a harmless value, and `run` reports the fault afterwards.
enum Fault { NO_FAULT, OUT_OF_RANGE, DIVISION_BY_ZERO };
void report(Fault);
INLINE long within(long index, long length) { return index >= 0 && index < length ? index : (report(OUT_OF_RANGE), 0); }

// Moving vectors to and from memory. `load` and `store` take the first `count` lanes, each `stride` apart.
INLINE Floats& at(const float* p) { return *(Floats*)p; }
INLINE Mask& at(const int* p) { return *(Mask*)p; }
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Mask splat(int x) { return x - Mask{}; }
INLINE Mask splat(bool x) { return splat(-(int)x); }
Floats load(const float* p, long stride, long count);
Mask load(const int* p, long stride, long count);
Mask load(const bool* p, long stride, long count);
void store(float* p, long stride, long count, Floats x);
void store(int* p, long stride, long count, Mask x);
void store(bool* p, long stride, long count, Mask x);
// These are for lanes that lie together, in a loop whose last vector is not whole.
template <class T> INLINE auto load(const T* p, long count) { return __builtin_expect(count == LANES, 1) ? at(p) : load(p, 1, count); }
template <class T, class Vector> INLINE void store(T* p, long count, Vector x) {
  if (__builtin_expect(count == LANES, 1)) at(p) = x;
  else store(p, 1, count, x);
}
INLINE Mask lanes_below(long count) {
  static const int numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return at(numbers) < (int)count;
}

// Reductions. A NaN wins over every number.
struct Sum { template <class T> static INLINE T of(T a, T b) { return a + b; } };
struct Largest { template <class T> static INLINE T of(T a, T b) { return a != a ? a : a > b ? a : b; } };
struct Smallest { template <class T> static INLINE T of(T a, T b) { return a != a ? a : a < b ? a : b; } };
struct Either { template <class T> static INLINE T of(T a, T b) { return a | b; } };
struct Both { template <class T> static INLINE T of(T a, T b) { return a & b; } };

// Combine all the lanes, by combining the two halves again and again.
template <class Reduction, class Lane, long COUNT>
INLINE Lane fold_lanes(const void* lanes) {
  if constexpr (COUNT == 1) return *(const Lane*)lanes;
  else {
    typedef Lane Half __attribute__((vector_size(COUNT / 2 * 4)));
    Half halves[2];
    __builtin_memcpy(halves, lanes, COUNT * 4);
    if constexpr (COUNT == 2) return Reduction::of(halves[0][0], halves[1][0]);
    halves[0] = Reduction::of(halves[0], halves[1]);
    return fold_lanes<Reduction, Lane, COUNT / 2>(halves);
  }
}
template <class Reduction> INLINE float fold(Floats x) { return fold_lanes<Reduction, float, LANES>(&x); }
template <class Reduction> INLINE int fold(Mask x) { return fold_lanes<Reduction, int, LANES>(&x); }

template <class Flag, class T> INLINE T choose(Flag flag, T a, T b) { return flag ? a : b; }
INLINE double choose(bool flag, double a, double b) {  // GCC vectorises this form even if the flag doesn't vary.
  return __builtin_bit_cast(double, (__builtin_bit_cast(long, a) & -(long)flag) | (__builtin_bit_cast(long, b) & (flag - 1L)));
}
template <class T> INLINE T inverse(T x) { return ~x; }
INLINE bool inverse(bool x) { return !x; }
template <class T> INLINE T absolute(T x) { return x <= 0 ? 0 - x : x; }
INLINE Floats absolute(Floats x) { return (Floats)((Mask)x & 0x7fffffff); }
INLINE Floats with_sign_of(Floats size, Floats x) { return (Floats)((Mask)absolute(size) | ((Mask)x & ~0x7fffffff)); }

// Split x as n log 2 + r, with a whole n and a small r. Return exp(r) - 1, from its Taylor series.
INLINE Floats reduced_exponential(Floats x, Mask& n) {
  constexpr float WHOLE = 12582912.f;  // Adding 1.5 * 2^23 rounds to a whole number, which is left in the low bits.
  Floats shifted = x * 1.44269504f + WHOLE, whole = shifted - WHOLE, r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  n = (Mask)shifted - (Mask)splat(WHOLE);
  return r + r * r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040))))));
}
INLINE Floats two_to_the(Mask n) { return (Floats)((n + 127) * (1 << 23)); }

INLINE Floats exponential(Floats x) {
  Mask n;
  Floats small = reduced_exponential(x < -104.f ? 0.f : x > 89.f ? 89.f : x, n);
  // Two factors reach both ends of the range. Zero is chosen and not computed, as underflowing is slow.
  return x < -104.f ? 0.f : (1 + small) * two_to_the(n >> 1) * two_to_the(n - (n >> 1));
}
// This is exp(x) - 1 for an x up to 88, as ELU and tanh need it.
INLINE Floats decay_minus_one(Floats x) {
  Mask n;
  Floats small = reduced_exponential(x < -20.f ? -20.f : x, n), scale = two_to_the(n);
  return scale * small + (scale - 1);
}
INLINE Floats exponential_minus_one(Floats x) { return x > 20.f ? exponential(x) : decay_minus_one(x); }
INLINE Floats hyperbolic_tangent(Floats x) {
  Floats e = decay_minus_one(-2 * absolute(x));
  return with_sign_of(e / (e + 2), x);
}

// With x = m 2^n and m near 1, log x = n log 2 + 2 atanh((m - 1) / (m + 1)).
INLINE Floats logarithm(Floats x) {
  Mask tiny = x < 0x1p-126f, bits = (Mask)(tiny ? x * 0x1p24f : x), n = (bits - (Mask)splat(0.70710678f)) >> 23;
  Floats m = (Floats)(bits - n * (1 << 23)), s = (m - 1) / (m + 1), z = s * s;
  Floats result = __builtin_convertvector(tiny ? n - 24 : n, Floats) * 0.69314718f +
                  s * (2 + z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9)))));
  return x > 0 ? (x < INFINITE ? result : x) : x == 0 ? splat(-INFINITE) : splat(__builtin_nanf(""));
}
// The last factor undoes the rounding of 1 + x (Goldberg, 1991, theorem 4).
INLINE Floats logarithm_of_one_plus(Floats x) {
  Floats sum = 1 + x;
  return sum == 1 ? x : x == INFINITE ? x : logarithm(sum) * (x / (sum - 1));
}
// This is the Taylor series near zero, and elsewhere formula 7.1.26 of Abramowitz and Stegun (1964).
INLINE Floats error_function(Floats x) {
  Floats z = x * x, t = 1 / (1 + 0.3275911f * absolute(x));
  Floats near = x * 1.12837917f * (1 + z * (-1.f / 3 + z * (1.f / 10 + z * (-1.f / 42 + z * (1.f / 216)))));
  Floats far = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return z < 0.125f ? near : with_sign_of(1 - far * exponential(z > 25.f ? -25.f : -z), x);
}
INLINE Floats square_root(Floats x) {
#if defined(__AVX__)
  asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
#else
  for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
#endif
  return x;
}

INLINE double square_root(double x) { return __builtin_sqrt(x); }
INLINE double exponential(double x) { return __builtin_exp(x); }
INLINE double exponential_minus_one(double x) { return __builtin_expm1(x); }
INLINE double decay_minus_one(double x) { return __builtin_expm1(x); }
INLINE double hyperbolic_tangent(double x) { return __builtin_tanh(x); }
INLINE double logarithm(double x) { return __builtin_log(x); }
INLINE double logarithm_of_one_plus(double x) { return __builtin_log1p(x); }
INLINE double error_function(double x) { return __builtin_erf(x); }

template <class T> constexpr bool IS_WHOLE = T(0.5) == 0;
template <class T> INLINE T left_over(T a, T b) {
  if constexpr (IS_WHOLE<T>) return b == 0 ? (report(DIVISION_BY_ZERO), 0) : b == -1 ? 0 : a % b;
  else return __builtin_fmod(a, b);
}
template <class T> INLINE T floored_quotient(T a, T b) {
  T rest = left_over(a, b), below = rest != 0 && (rest < 0) != (b < 0);
  if constexpr (IS_WHOLE<T>) return b == 0 ? 0 : b == -1 ? -a : a / b - below;
  else return b == 0 ? a / b : __builtin_rint((a - rest) / b) - below;
}
template <class T> INLINE T power(T a, T b) {
  if constexpr (!IS_WHOLE<T>) return __builtin_pow(a, b);
  else {
    T result = b >= 0 || a == 1 || a == -1;
    for (unsigned long rest = b; rest; rest /= 2, a *= a) result *= rest % 2 ? a : 1;
    return result;
  }
}
