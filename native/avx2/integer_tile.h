// Integer tiles on AVX2, where vpmaddubsw adds two unsigned-by-signed byte products into an int16.
//
// Codes of 4 bits or fewer: a run's results fit an int16 (8 * 2 * 15 * 127 = 30,480, and for 2 bits
// 32 * 2 * 3 * 127), so a step costs a multiply and an add, and the sums are widened once a run.
// Codes of 5 and 6 bits: four and two steps fit.
// Codes of 8 bits: even one result can saturate, so the weight's sign moves to the activation
// (2 * 128 * 127 = 32,512), and every step is widened.
// Bytes that were looked up from fewer bits: every step is widened too, but the activations' scale
// leaves room for the sum of each two neighbours, so nothing saturates. That scale is up to a
// quarter coarser, which would show beside weights of 8 bits, and does not beside these.
#pragma once

#include "avx2/ints.h"

namespace inferry::avx2 {

// 6 rows by 2 registers hold 12 sums, and leave two for weights, one for input and one a product.
constexpr int kIntegerTileRows = 6;
constexpr int kWordTileRows = 6, kPairTileRows = 6;
constexpr int kDotSums = 4;  // The vectors of sums that fit beside two of weights.

// Unpacking adds an eighth to a full tile. From this many rows on, a panel is widened once instead.
constexpr bool widens(Index rows) { return rows >= 24; }

constexpr int kLookedUpBytes = 7;

// Codes that wide share a tile once they are widened.
constexpr int arithmetic_of(int bits, int code_bits) {
  if (code_bits == 8 && bits < 8) return kLookedUpBytes;
  return code_bits <= 2 ? 2 : code_bits <= 4 ? 4 : code_bits;
}

#define INFERRY_LIMITED_PAIRS

// What the largest sum of two neighbouring activations counts for, beside the largest one alone.
inline float pair_weight(const Matrix& matrix) {
  if (arithmetic_of(int(matrix.format.bits), int(matrix.code_bits)) != kLookedUpBytes) return 0;
  Index largest_code = 1;
  for (const uint8_t code : matrix.lookup) largest_code = larger(largest_code, code);
  return 127 / static_cast<float>(0x7FFF / largest_code - 1);  // Rounding may add one.
}

// The sums of neighbours, in any order.
INFERRY_INLINE Floats pair_sums(Floats x) {
  const __m256 sums = _mm256_hadd_ps(x.low, x.high);
  return {sums, sums};
}

// Keeps a running sum in its register. GCC otherwise regroups the unrolled additions into a tree,
// and spills the products that wait for it.
INFERRY_INLINE __m256i in_order(__m256i sum) {
#if defined(__GNUC__)
  asm("" : "+x"(sum));
#endif
  return sum;
}

INFERRY_INLINE __m256i load_bytes(const void* bytes) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(bytes));
}

INFERRY_INLINE void look_up_step(const uint8_t* lookup, uint8_t* codes) {
  INFERRY_UNROLL for (Index i = 0; i < kStepBytes; i += 32) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(codes + i),
                        look_up(lookup, load_bytes(codes + i)));
  }
}

template <int Bits>
INFERRY_INLINE __m256i unpack(const uint8_t* group, int step) {
  const auto part = [&](Plane plane) {
    __m256i w = load_bytes(group + plane.offset);
    if (plane.shift > 0) w = _mm256_srli_epi16(w, plane.shift);
    if (plane.shift < 0) w = _mm256_slli_epi16(w, -plane.shift);
    return Bits == 8 ? w : _mm256_and_si256(w, _mm256_set1_epi8(static_cast<char>(plane.mask)));
  };
  const __m256i low = part(low_plane(Bits, step));
  return Bits == low_bits(Bits) ? low : _mm256_or_si256(low, part(high_plane(Bits, step)));
}

// Asks for every line of the codes ahead, evenly over a group's passes and steps. Zen 3 does not
// fetch a line's neighbour by itself: with a hint at every other line, bytes come 40% slower.
template <int Bits, int Vectors>
INFERRY_INLINE void fetch_codes(const uint8_t* group, int lane, int step) {
  constexpr int kLines = Bits * kStepBytes / kLine, kTurns = kPanel / (8 * Vectors) * kSteps;
  const int turn = lane / (8 * Vectors) * kSteps + step;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(group) + kNearAhead;
  INFERRY_UNROLL for (int line = turn * kLines / kTurns; line < (turn + 1) * kLines / kTurns;
                      ++line) {
    prefetch<1>(ahead + line * kLine);
  }
}

// Steps [first, first + Steps) of Vectors * 8 weight rows from `lane` on, as int16 sums; or for
// bytes as int32 sums.
template <int Bits, bool LooksUp, int CodeBits, int Steps, bool Fresh, int Rows, int Vectors>
INFERRY_INLINE void add_steps(const uint8_t* group, int lane, int first, const int8_t* input,
                              const uint8_t* lookup, __m256i (&sums)[Rows][Vectors]) {
  constexpr bool kSigned = CodeBits == 8;
  INFERRY_UNROLL for (int step = first; step < first + Steps; ++step) {
    if (Bits < 8 || kSigned) fetch_codes<Bits, Vectors>(group, lane, step);  // Unless widened.
    __m256i weights[Vectors], magnitudes[Vectors];
    INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
      __m256i w = unpack<Bits>(group + lane * 4 + v * 32, step);
      if (LooksUp) w = look_up(lookup, w);
      weights[v] = kSigned ? _mm256_xor_si256(w, _mm256_set1_epi8(-128)) : w;
      magnitudes[v] = kSigned ? _mm256_abs_epi8(weights[v]) : w;
    }
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      const __m256i x = _mm256_set1_epi32(four_bytes(input + r * kGroup + step * 4));
      INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
        __m256i sum = kSigned ? _mm256_maddubs_epi16(magnitudes[v], _mm256_sign_epi8(x, weights[v]))
                              : _mm256_maddubs_epi16(weights[v], x);
        if constexpr (CodeBits >= kLookedUpBytes) {
          sum = _mm256_madd_epi16(sum, _mm256_set1_epi16(1));
          if (!Fresh || step > first) sum = _mm256_add_epi32(sum, sums[r][v]);
        } else {
          if (!Fresh || step > first) sum = _mm256_add_epi16(sum, sums[r][v]);
        }
        sums[r][v] = in_order(sum);
      }
    }
    if (Rows > 4) keep_in_memory();
  }
}

// Adds one run of Vectors * 8 weight rows to `out`. It begins at step `first` of the first group.
template <int Bits, bool LooksUp, int CodeBits, int Steps, int Rows, int Vectors>
INFERRY_INLINE void add_run(const IntegerTile& tile, int lane, int first, float* out) {
  constexpr int kInGroup = smaller(Steps, kSteps);
  constexpr int kFitting = CodeBits == 6 ? 2 : CodeBits == 5 ? 4 : kInGroup;
  const QuantizedRows& input = tile.input;
  const uint8_t* group = tile.codes;

  __m256i sums[Rows][Vectors], wide[Rows][Vectors];
  const auto widened = [&](int r, int v, bool is_first) {
    const __m256i before = is_first ? _mm256_set1_epi32(input.starts[r]) : wide[r][v];
    if (CodeBits == kLookedUpBytes) return _mm256_add_epi32(sums[r][v], before);
    return _mm256_add_epi32(_mm256_madd_epi16(sums[r][v], _mm256_set1_epi16(1)), before);
  };
  INFERRY_UNROLL for (int part = 0; part < kInGroup; part += kFitting) {
    INFERRY_UNROLL for (int r = 0; r < Rows && part; ++r) {
      INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) wide[r][v] = widened(r, v, part == kFitting);
    }
    add_steps<Bits, LooksUp, CodeBits, kFitting, true>(group, lane, first + part, input.codes,
                                                       tile.lookup, sums);
    for (Index g = 1; g < Steps / kSteps; ++g) {
      add_steps<Bits, LooksUp, CodeBits, kSteps, false>(group + g * Bits * kStepBytes, lane, 0,
                                                        input.codes + g * kGroup * kIntegerTileRows,
                                                        tile.lookup, sums);
    }
  }
  INFERRY_UNROLL for (int v = 0; v < Vectors; ++v, lane += 8) {
    const __m256 scale =
        tile.scales ? _mm256_loadu_ps(tile.scales + lane) : load_halves(tile.halves + lane);
    const __m256 unbias = _mm256_mul_ps(scale, _mm256_set1_ps(-kFloatBias));
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      const __m256 scaled =
          CodeBits == 8 ? _mm256_mul_ps(_mm256_cvtepi32_ps(sums[r][v]), scale)
                        : _mm256_fmadd_ps(_mm256_castsi256_ps(widened(r, v, kFitting == kInGroup)),
                                          scale, unbias);
      float* total = out + r * kPanel + lane;
      const __m256 input_scale = _mm256_set1_ps(input.scales[r]);
      _mm256_storeu_ps(total, _mm256_fmadd_ps(scaled, input_scale, _mm256_loadu_ps(total)));
    }
    if (Rows > 2) keep_in_memory();  // The float sums, which are touched once a run.
  }
}

// Bits is the width in memory; the codes were CodeBits wide before any widening. A run has Steps
// steps.
template <int Bits, bool LooksUp, int CodeBits, int Steps, int Rows>
INFERRY_NOINLINE void integer_tile(IntegerTile tile, float* out) {
  // Signed weights take two registers a vector.
  constexpr int kVectors = CodeBits == 8 && Rows > 4 ? 1 : 2;
  for (Index i = 0; i < Rows * kPanel; i += kLanes) store(out + i, splat(0));
  constexpr Index groups = divide_up(Steps, kSteps);
  for (Index done = 0; done < tile.groups; done += groups) {
    tile.ahead.advance();
    INFERRY_UNROLL for (int first = 0; first < kSteps; first += Steps) {
      INFERRY_UNROLL for (int lane = 0; lane < kPanel; lane += 8 * kVectors) {
        add_run<Bits, LooksUp, CodeBits, Steps, Rows, kVectors>(tile, lane, first, out);
      }
      tile.next_run(kIntegerTileRows);
    }
    tile.codes += groups * Bits * kStepBytes;
    tile.input.codes += groups * kGroup * kIntegerTileRows;
  }
}

// vpmaddwd and an add do 16 products where an FMA does 8, and the add has ports of its own.
INFERRY_INLINE __m256i add_products(__m256i sum, __m256i weights, __m256i x) {
#ifdef __GNUC__  // Given the intrinsics, GCC does many products first, and spills them.
  __m256i products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+x"(sum), "=&x"(products)
               : "x"(weights), "x"(x));
  return sum;
#else
  return _mm256_add_epi32(sum, _mm256_madd_epi16(weights, x));
#endif
}

INFERRY_INLINE Ints dot_words(Ints sum, Ints weights, Ints x) {
  return {add_products(sum.low, weights.low, x.low), add_products(sum.high, weights.high, x.high)};
}

template <int Rows>
INFERRY_NOINLINE void word_tile(const WordTile tile, float* out) {
  for (int half = 0; half < 2; ++half) {
    Ints sums[Rows];
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) sums[r] = splat_int(0);
    const int16_t* weights = tile.weights + half * kPanel;
    for (size_t k = 0, pairs = tile.pieces * kSteps; k < pairs; k += 2) {
      if (tile.ahead) Lookahead{tile.ahead + (half * pairs + k) * kLine, 2}.advance();
      const int8_t* input = tile.input + place_of(k, 0, kWordTileRows);
      INFERRY_UNROLL for (int pair = 0; pair < 2; ++pair, weights += 2 * kPanel) {
        const Ints loaded = load_pairs(weights);
        INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints x = splat_int(four_bytes(input + r * kGroup + pair * 4));
          sums[r] = dot_words(sums[r], loaded, x);
        }
      }
    }
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      store(out + r * kPanel + half * kLanes, to_floats(sums[r]));
    }
  }
}

// Byte products as fast as a multiply and an add go, for measuring the peak. Returns their number.
Index spin_bytes(Index rounds, float* sink) {
  constexpr int kChains = 12;
  __m256i sums[kChains], x = _mm256_set1_epi32(int32_t(rounds));
  INFERRY_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = _mm256_set1_epi32(i);
  for (Index round = 0; round < rounds; ++round) {
    INFERRY_UNROLL for (int i = 0; i < kChains; ++i) {
      sums[i] = _mm256_add_epi16(sums[i], _mm256_maddubs_epi16(sums[i], x));
    }
  }
  INFERRY_UNROLL for (int i = 0; i < kChains; ++i)* sink +=
      _mm256_cvtss_f32(_mm256_cvtepi32_ps(sums[i]));
  return rounds * kChains * 32;
}

}  // namespace inferry::avx2

#include "generic/pair_tile.h"
