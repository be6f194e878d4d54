// What every generated step is linked with: matrix products, strided vectors, sorting and threads.
#include <omp.h>
#include <stdlib.h>

#include <utility>

#include "vectors.h"

#define UNROLLED _Pragma("GCC unroll 32")

static int fault;
void report(Fault found) { __atomic_store_n(&fault, found, __ATOMIC_RELAXED); }

// Run the step `times` times, moving each of the first `moving` addresses on by its `advance`. Return any fault.
extern "C" __attribute__((visibility("default"))) int run(char** given, char* made, long times, long moving, const long* advance) {
  for (long time = 0; time < times && !fault; time++) {
    step(given, made);
    for (long i = 0; i < moving; i++) given[i] += advance[i];
  }
  return __atomic_exchange_n(&fault, NO_FAULT, __ATOMIC_RELAXED);
}

// OpenMP's threads are the ones that PyTorch uses, so no second set competes for the cores. If other processes do,
// waiting for a thread takes longer than doing its share. The caller then does all shares itself for a while, which
// gives the same results.
void in_parallel(void (*phase)(char**, char*, long), long shares, int threads, char** given, char* made) {
  static thread_local double alone_until = 0;
  double started = shares > 1 ? omp_get_wtime() : 0, own = 0;
  if (shares == 1 || started < alone_until) {
    for (long share = 0; share < shares; share++) phase(given, made, share);
    return;
  }
#pragma omp parallel for schedule(static) num_threads(threads)  // A smaller team would end the other threads.
  for (long share = 0; share < shares; share++) {
    double before = omp_get_wtime();
    phase(given, made, share);
    if (share == 0) own = omp_get_wtime() - before;
  }
  constexpr double PATIENCE = 20;  // Trying the threads again then costs at most a twentieth of the time.
  double now = omp_get_wtime(), lost = now - started - shares * own;
  alone_until = now + Smallest::of(PATIENCE * lost, 1.0);
}

template <class Vector, class T> static INLINE Vector load_lanes(const T* p, long stride, long count) {
  Vector x{};
  if (sizeof(T) == 4 && stride == 1 && count == LANES) __builtin_memcpy(&x, p, sizeof x);
  else for (long lane = 0; lane < count; lane++) x[lane] = p[lane * stride];
  return x;
}
template <class Vector, class T> static INLINE void store_lanes(T* p, long stride, long count, Vector x) {
  for (long lane = 0; lane < count; lane++) p[lane * stride] = x[lane];
}
Floats load(const float* p, long stride, long count) { return load_lanes<Floats>(p, stride, count); }
Mask load(const int* p, long stride, long count) { return load_lanes<Mask>(p, stride, count); }
Mask load(const bool* p, long stride, long count) { return -load_lanes<Mask>(p, stride, count); }
void store(float* p, long stride, long count, Floats x) { store_lanes(p, stride, count, x); }
void store(int* p, long stride, long count, Mask x) { store_lanes(p, stride, count, x); }
void store(bool* p, long stride, long count, Mask x) { store_lanes(p, stride, count, x); }

// Each key becomes a whole number of the same order, with its position in the low half, so that ties keep theirs.
void sort_rows(const float* keys, long* order, long rows, long length, bool descending) {
  for (; rows--; keys += length, order += length) {
    for (long i = 0; i < length; i++) {
      int bits = keys[i] != keys[i] ? 0x7fc00000 : __builtin_bit_cast(int, keys[i]);
      long rank = bits < 0 ? -(long)(bits & 0x7fffffff) : bits;
      order[i] = (descending ? -rank : rank) * (1L << 32) + i;
    }
    qsort(order, length, sizeof(long), [](const void* a, const void* b) { return *(long*)a < *(long*)b ? -1 : 1; });
    for (long i = 0; i < length; i++) order[i] &= 0xffffffff;
  }
}

// Interleave the first halves of two vectors, or with HALF = 1 their second halves.
template <int HALF, int... LANE> static INLINE Floats zip(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (HALF * LANES / 2 + LANE / 2 + LANE % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, Mask{(HALF * LANES / 2 + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

static INLINE void transpose(Floats* square) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
    Floats next[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      next[2 * i] = zip<0>(square[i], square[i + LANES / 2], std::make_integer_sequence<int, LANES>());
      next[2 * i + 1] = zip<1>(square[i], square[i + LANES / 2], std::make_integer_sequence<int, LANES>());
    }
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
  }
}

// Round two vectors to bf16, as words of two neighbours in a line or of one number from each vector.
template <Pairing PAIRING> static INLINE Floats rounded(Floats first, Floats second) {
#ifdef HAS_BF16
  static const short in_turn[] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                  8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  if (PAIRING != SINGLE) asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(first) : "v"(first), "v"(second));
  if (PAIRING == BETWEEN_LINES) asm("vpermw %1, %2, %0" : "=v"(first) : "v"(first), "v"(at((const int*)in_turn)));
#endif
  return first;
}

// Read a square of the source's lines, and write its words. `step` is 1 and nothing is missing from it.
template <Pairing PAIRING> static void pack_square(bool turned, const float* from, long pitch, float* to, long to_pitch) {
  Floats square[LANES];
  UNROLLED for (int i = 0; i < LANES; i++, from += PAIRING == BETWEEN_LINES ? 2 * pitch : pitch)
    square[i] = rounded<PAIRING>(at(from), at(from + (PAIRING == SINGLE ? 0 : PAIRING == WITHIN_LINES ? LANES : pitch)));
  if (turned) transpose(square);
  UNROLLED for (int i = 0; i < LANES; i++, to += to_pitch) at(to) = square[i];
}

// Copy a matrix into rows of words, transposed if `turned`, and padded with zeros to whole squares of LANES words.
void pack(Pairing pairing, bool turned, const float* from, long lines, long pitch, long length, long step, float* to, long to_pitch) {
#ifdef HAS_BF16
  auto square = pairing == SINGLE ? pack_square<SINGLE> : pairing == WITHIN_LINES ? pack_square<WITHIN_LINES> : pack_square<BETWEEN_LINES>;
#else
  auto square = pack_square<SINGLE>;
#endif
  long height = pairing == BETWEEN_LINES ? 2 * LANES : LANES, width = pairing == WITHIN_LINES ? 2 * LANES : LANES;
  for (long line = 0, i = 0; line < lines; line += height, i += LANES)
    for (long column = 0, j = 0; column < length; column += width, j += LANES) {
      const float* corner = from + line * pitch + column * step;
      float* place = turned ? to + j * to_pitch + i : to + i * to_pitch + j;
      if (step == 1 && line + height <= lines && column + width <= length) {
        square(turned, corner, pitch, place, to_pitch);
        continue;
      }
      alignas(64) float edge[2 * LANES * LANES];
      for (long row = 0; row < height; row++)
        for (long part = 0; part < width; part += LANES) {
          long count = line + row < lines ? Smallest::of(length - column - part, LANES) : 0;
          at(edge + row * width + part) = count > 0 ? load_lanes<Floats>(corner + row * pitch + part * step, step, count) : Floats{};
        }
      square(turned, edge, width, place, to_pitch);
    }
}

struct Factors {
  long inner;
  const float* a;
  long a_down, a_across;
  const float* b;
  long b_pitch;
  float* c;
  long c_pitch;
  bool add;
};

// Work out ROWS rows and VECTORS vectors of the product in registers. Rows from `height` on repeat the last one.
template <bool BF16, int ROWS, int VECTORS> static void block(const Factors& f, long row, long column, long height) {
  Floats sums[ROWS][VECTORS] = {};
  const float *a[ROWS], *b = f.b + column;
  UNROLLED for (int i = 0; i < ROWS; i++) a[i] = f.a + Smallest::of(row + i, height - 1) * f.a_down;
  for (long k = 0, place = 0, step = f.a_across, pitch = f.b_pitch, inner = f.inner; k < inner; k++, place += step, b += pitch) {
    Floats right[VECTORS];
    UNROLLED for (int j = 0; j < VECTORS; j++) right[j] = at(b + j * LANES);
    UNROLLED for (int i = 0; i < ROWS; i++) {
      Floats left = BF16 ? (Floats)splat(*(const int*)(a[i] + place)) : splat(a[i][place]);
      UNROLLED for (int j = 0; j < VECTORS; j++)
        if constexpr (BF16) asm("vdpbf16ps %1, %2, %0" : "+v"(sums[i][j]) : "v"(left), "v"(right[j]));
        else sums[i][j] += left * right[j];
    }
  }
  float* c = f.c + row * f.c_pitch + column;
  const long c_pitch = f.c_pitch, add = f.add;
  UNROLLED for (int i = 0; i < ROWS; i++, c += c_pitch)
    if (row + i < height) {
      if (add) UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] += at(c + j * LANES);
      UNROLLED for (int j = 0; j < VECTORS; j++) at(c + j * LANES) = sums[i][j];
    }
}

// Blocks of 6 rows by 4 vectors fill AVX-512's 32 registers, and those by 2 vectors fill the 16 of other CPUs.
template <bool BF16, int VECTORS = LANES == 16 ? 4 : 2> static void blocks(const Factors& f, long height, long width, long column = 0) {
  constexpr int ROWS = VECTORS == 1 || (VECTORS == 2 && LANES == 16) ? 8 : 6;
  for (; column + (VECTORS - 1) * LANES < width; column += VECTORS * LANES) {
    long row = 0;
    for (; row + ROWS - 1 <= height; row += ROWS) block<BF16, ROWS, VECTORS>(f, row, column, height);
    for (; row < height; row += 2) block<BF16, 2, VECTORS>(f, row, column, height);
  }
  if constexpr (VECTORS > 1) blocks<BF16, VECTORS - 1>(f, height, width, column);
}

#ifdef HAS_AMX
#define TILE_LOAD(tile, address, pitch) asm volatile("tileloadd (%0,%1,4), %%tmm" #tile ::"r"(address), "r"(pitch) : "memory")
#define TILE_START(tile, address) if (f.add) TILE_LOAD(tile, address, f.c_pitch); else asm volatile("tilezero %%tmm" #tile ::)
#define TILE_STORE(tile, address) asm volatile("tilestored %%tmm" #tile ", (%0,%1,4)" ::"r"(address), "r"(f.c_pitch) : "memory")
#define TILE_MULTIPLY(c, a, b) asm volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c ::)

// AMX multiplies squares of 16 by 16 words. Registers 0 to 3 hold two by two of the product's, and 4 to 7 the factors'.
static void squares(const Factors f, long height, long width) {
  alignas(64) static const unsigned char layout[64] = {
      1,  0, 0,  0, 0,  0, 0,  0, 0,  0, 0,  0, 0,  0, 0,  0,  // The first palette,
      64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0,  // with 64 bytes in each row of each register,
      0,  0, 0,  0, 0,  0, 0,  0, 0,  0, 0,  0, 0,  0, 0,  0,  16, 16, 16, 16, 16, 16, 16, 16};  // and 16 rows.
  asm volatile("ldtilecfg %0" ::"m"(layout));
  for (long column = 0; column < width; column += 32)
    for (long row = 0; row < height; row += 32) {
      const bool tall = row + 16 < height, wide = column + 16 < width;
      float *c = f.c + row * f.c_pitch + column, *lower = c + 16 * f.c_pitch;
      TILE_START(0, c);
      if (wide) { TILE_START(1, c + 16); }
      if (tall) { TILE_START(2, lower); }
      if (tall && wide) { TILE_START(3, lower + 16); }
      for (long k = 0; k < f.inner; k += 16) {
        const float *a = f.a + row * f.a_down + k, *b = f.b + k * f.b_pitch + column;
        TILE_LOAD(4, a, f.a_down);
        TILE_LOAD(6, b, f.b_pitch);
        TILE_MULTIPLY(0, 4, 6);
        if (wide) { TILE_LOAD(7, b + 16, f.b_pitch); TILE_MULTIPLY(1, 4, 7); }
        if (tall) { TILE_LOAD(5, a + 16 * f.a_down, f.a_down); TILE_MULTIPLY(2, 5, 6); }
        if (tall && wide) TILE_MULTIPLY(3, 5, 7);
      }
      TILE_STORE(0, c);
      if (wide) TILE_STORE(1, c + 16);
      if (tall) TILE_STORE(2, lower);
      if (tall && wide) TILE_STORE(3, lower + 16);
    }
}
#endif

// Set c [height, width] to a [height, inner] times b [inner, width], or add that to it. The rows of b and c are padded
// to whole vectors. In bf16, a and b are from `pack`, in pairs along the inner axis, and c is padded to whole squares.
void multiply(bool bf16, long height, long width, long inner, const float* a, long a_down, long a_across,
              const float* b, long b_pitch, float* c, long c_pitch, bool add) {
  if (bf16) inner = (inner + 1) / 2;
#ifdef HAS_AMX
  if (bf16) return squares({inner, a, a_down, a_across, b, b_pitch, c, c_pitch, add}, height, width);
#endif
  constexpr long DEPTH = 128;  // This many rows of b, a block wide, stay in the L1 cache.
  for (long k = 0; k < inner; k += DEPTH) {
    Factors f{Smallest::of(inner - k, DEPTH), a + k * a_across, a_down, a_across, b + k * b_pitch, b_pitch, c, c_pitch, add || k};
#if defined(HAS_BF16) && !defined(HAS_AMX)
    if (bf16) blocks<true>(f, height, width);
#endif
    if (!bf16) blocks<false>(f, height, width);
  }
}
