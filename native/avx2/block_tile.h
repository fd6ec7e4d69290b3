// Tiles for formats whose blocks of 256 have integer multipliers: the K-quants and the IQ types.
//
// AVX2 must widen its int16 sums with vpmaddwd anyway, and that can apply a run's multiplier for
// nothing. So the activations get the weights' form, a scale for each block and a small integer
// multiplier for each run. A block's sum then stays an integer, and the float work is done once a
// block and not once a run. With dot product instructions there is nothing to gain.
//
// Narrow codes are summed as int16 through a run, or half of one. Codes of 6 bits fit only about
// zero (4 * 2 * 32 * 127 = 32,512), so their sums start at minus the zero point's share, and may
// wrap on the way.
#pragma once

#include "avx2/integer_tile.h"
#include "generic/math.h"

#define INFERRY_WHOLE_BLOCKS

namespace inferry::avx2 {

constexpr Index kBlock = 256, kBlockGroups = kBlock / kGroup;
// The activations' largest multiplier. A run's sum times this fits an int16: 32 * 127 * 8 = 32,512.
constexpr float kLargestMultiplier = 8;

// Whether the zero point goes into the int16 sums. Otherwise it is treated as an offset.
constexpr bool is_centred(Index code_bits) { return code_bits == 3 || code_bits == 6; }

inline bool sums_whole_blocks(const Matrix& matrix) {
  const Format& format = matrix.format;
  const bool has_multipliers = format.block == kBlock && format.sub_block && !format.nibbles;
  const bool has_tile = format.bits >= 3 && format.bits <= 6 && format.number != Number::kBfloat16;
  if (!has_multipliers || !has_tile || format.row_scaled_input) return false;
  if (is_centred(matrix.code_bits)) {
    return !format.offsets && format.zero_point == Index{1} << (format.bits - 1);
  }
  return !format.offsets || !format.zero_point;
}

// Activations.

// Of 16 activations: the sum of the first two of every four, and that of the other two, as int16.
INFERRY_INLINE __m128i sums_by_pair(const int8_t* codes) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes));
  __m128i sums = _mm_maddubs_epi16(_mm_set1_epi8(1), bytes);
  sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4E));
  return _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xB1));
}

// The tiles read QuantizedRows in their own way. `sums` begins with the blocks' scales. `scales`
// has each run's multiplier: as an int32 for looked-up bytes, and otherwise twice as an int16.
// `starts` has pairs of int16. For centred codes they are the first values of a run's sums.
// Otherwise, at every other run, they are its sum of activations and the next run's, times their
// multipliers.
template <Index Run>
void quantize_blocks_of(const float* x, const Matrix& matrix, const QuantizedRows& out, Index row) {
  constexpr Index kRoom = kIntegerTileRows, kRuns = kBlock / Run;
  const Index runs = matrix.columns / Run, first = row / out.height * kRoom,
              place = row % out.height;
  int8_t* codes = out.codes + first * matrix.columns + place * kGroup;
  const float pairs = pair_weight(matrix);

  for (Index block = 0; block < runs / kRuns; ++block, x += kBlock, codes += kBlock * kRoom) {
    alignas(32) float tops[kLanes] = {}, multipliers[kLanes], inverses[kLanes];
    Floats poison = splat(0);  // It carries a NaN or an infinity into the scale.
    INFERRY_UNROLL for (Index run = 0; run < kRuns; ++run) {
      Floats top = splat(0);
      INFERRY_UNROLL for (Index i = run * Run; i < (run + 1) * Run; i += kLanes) {
        top = maximum(top, magnitude(load(x + i)));
        if (pairs > 0) top = maximum(top, magnitude(pair_sums(load(x + i))) * splat(pairs));
        poison = multiply_add(load(x + i), splat(0), poison);
      }
      tops[run] = maximum_of(top);
    }
    const float unit = maximum_of(load(tops)) / kLargestMultiplier;
    const float scale = unit * (1.0f / 127);
    out.sums[row * runs + block] = scale + sum_of(poison);
    const Floats units = load(tops) / splat(scale > 1e-30f ? unit : 1);
    const Floats rounded_up =
        clamp({_mm256_ceil_ps(units.low), _mm256_ceil_ps(units.high)}, 1, kLargestMultiplier);
    store(multipliers, rounded_up);
    store(inverses, scale > 1e-30f ? splat(1) / (rounded_up * splat(scale)) : splat(0));

    __m128i earlier = _mm_setzero_si128();
    INFERRY_UNROLL for (Index run = 0; run < kRuns; ++run) {
      __m128i sums = _mm_setzero_si128();
      INFERRY_UNROLL for (Index i = run * Run; i < (run + 1) * Run; i += kLanes) {
        int8_t* sixteen = codes + i / kGroup * kGroup * kRoom + i % kGroup;
        store(sixteen, load(x + i) * splat(inverses[run]));
        sums = _mm_add_epi16(sums, sums_by_pair(sixteen));
      }
      const Index at = first * runs + (block * kRuns + run) * kRoom + place;
      const __m128i multiplier = _mm_set1_epi16(static_cast<int16_t>(multipliers[run]));
      const bool is_wide = matrix.code_bits == 8;
      _mm_store_ss(out.scales + at,
                   _mm_castsi128_ps(is_wide ? _mm_srli_epi32(multiplier, 16) : multiplier));
      if (is_centred(matrix.code_bits)) {
        const __m128i minus_zero_point = _mm_set1_epi16(static_cast<int16_t>(-matrix.zero_point));
        out.starts[at] = _mm_cvtsi128_si32(_mm_mullo_epi16(sums, minus_zero_point));
        continue;
      }
      sums = _mm_mullo_epi16(sums, multiplier);
      const __m128i both = _mm_unpacklo_epi32(earlier, sums);
      if (run % 2) out.starts[at - kRoom] = _mm_cvtsi128_si32(_mm_hadd_epi16(both, both));
      earlier = sums;
    }
  }
}

inline void quantize_blocks(const float* x, const Matrix& matrix, const QuantizedRows& out,
                            Index row) {
  (matrix.run == 16 ? quantize_blocks_of<16> : quantize_blocks_of<32>)(x, matrix, out, row);
}

// Products.

INFERRY_INLINE __m128i load_eight(const int8_t* bytes) {
  return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes));
}

// Eight rows' multipliers, each as both int16 of its lane.
INFERRY_INLINE __m256i load_multipliers(const int8_t* bytes) {
  const __m256i twice = _mm256_setr_epi32(0, 0x01010101, 0x02020202, 0x03030303, 0x04040404,
                                          0x05050505, 0x06060606, 0x07070707);
  return _mm256_srai_epi16(_mm256_shuffle_epi8(_mm256_broadcastq_epi64(load_eight(bytes)), twice),
                           8);
}

// One block of one panel, for Vectors * 8 of its rows.
template <int Bits, bool LooksUp, int CodeBits, int Steps, int Rows, int Vectors>
class BlockPass {
 public:
  INFERRY_INLINE BlockPass(const Matrix& matrix, const IntegerTile& tile, const uint8_t* numbers,
                           Index lane)
      : matrix_(matrix),
        tile_(tile),
        numbers_(numbers),
        lane_(lane),
        run_stride_(matrix.format.offsets ? 2 * kPanel : kPanel),
        multipliers_(reinterpret_cast<const int8_t*>(numbers) + matrix.block_bytes -
                     kRuns * run_stride_ + lane) {}

  INFERRY_INLINE void add_to(float* out, Lookahead& ahead) {
    alignas(32) __m256i totals[Rows][Vectors];
    each([&](int r, int v) { totals[r][v] = _mm256_setzero_si256(); });
    for (Index group = 0; group < kBlockGroups; ++group) {
      if (!lane_) ahead.advance();
      fetch_numbers(group);
      INFERRY_UNROLL for (int first = 0; first < kSteps; first += kFitting) {
        add_part(group, first, totals);
      }
    }
    out = in_register(out + lane_);
    // An offset, or a zero point outside the sums, meets only the sum of a run's activations.
    const bool has_offsets = matrix_.format.offsets;
    alignas(32) __m256i shifts[Rows][Vectors];
    if (!is_centred(CodeBits)) weigh_sums(multipliers_ + (has_offsets ? kPanel : 0), shifts);
    INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
      const __m256 scale = load_numbers(v * 8);
      const __m256 offset = has_offsets
                                ? load_numbers(kPanel + v * 8)
                                : _mm256_mul_ps(scale, _mm256_set1_ps(-float(matrix_.zero_point)));
      INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
        __m256 sum = _mm256_mul_ps(_mm256_cvtepi32_ps(totals[r][v]), scale);
        if (!is_centred(CodeBits))
          sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(shifts[r][v]), offset, sum);
        float* total = out + r * kPanel + v * 8;
        const __m256 input_scale =
            _mm256_set1_ps(tile_.input.sums[r * (matrix_.columns / (4 * Steps))]);
        _mm256_storeu_ps(total, _mm256_fmadd_ps(sum, input_scale, _mm256_loadu_ps(total)));
      }
    }
  }

 private:
  static constexpr Index kRuns = kBlock / 4 / Steps, kPasses = kPanel / 8 / Vectors;
  static constexpr Index kCodesAhead = kPasses == 1 ? kNearAhead : kBlockGroups * Bits * kStepBytes;
  static constexpr bool kWidensEachStep = CodeBits == 8;
  static constexpr int kFitting = CodeBits == 5 ? 4 : Steps;

  template <class Body>
  static INFERRY_INLINE void each(const Body& body) {
    INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
      INFERRY_UNROLL for (int r = 0; r < Rows; ++r) body(r, v);
    }
  }

  // Each pass fetches its share of the codes ahead, a line at a time.
  INFERRY_INLINE void fetch_codes(Index group, int step) const {
    constexpr Index kLines = Bits * kStepBytes / kLine / kPasses;
    if (Bits == 8) return;  // They were widened.
    const Index first = (lane_ / (8 * Vectors) * kBlockGroups + group) * kLines;
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(tile_.codes) + kCodesAhead + first * kLine;
    INFERRY_UNROLL for (Index line = step * kLines / kSteps; line < (step + 1) * kLines / kSteps;
                        ++line) {
      prefetch<1>(ahead + line * kLine);
    }
  }

  INFERRY_INLINE void fetch_numbers(Index group) const {
    if (Bits == 8) return;
    const Index share = matrix_.block_bytes / kBlockGroups;
    const uintptr_t ahead =
        reinterpret_cast<uintptr_t>(numbers_) + matrix_.block_bytes + group * share;
    prefetch<1>(ahead);
    prefetch<1>(ahead + share / 2);
  }

  // Adds the steps of a group, from `first` on, whose sums fit an int16.
  INFERRY_INLINE void add_part(Index group, int first, __m256i (&totals)[Rows][Vectors]) const {
    const Index run = group * (kSteps / Steps) + first / Steps;
    const uint8_t* codes = in_register(tile_.codes + group * Bits * kStepBytes + lane_ * 4);
    const int8_t* input = in_register(tile_.input.codes + group * kGroup * kIntegerTileRows);
    const int32_t* starts = tile_.input.starts + run * kIntegerTileRows;
    alignas(32) __m256i sums[Rows][Vectors], multipliers[Vectors];
    // They are made early, so that no product waits for them, and there is no register to spare.
    INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
      multipliers[v] = load_multipliers(multipliers_ + run * run_stride_ + v * 8);
    }
    if (Rows > 2) hold_in_memory(multipliers);

    INFERRY_UNROLL for (int step = first; step < first + kFitting; ++step) {
      fetch_codes(group, step);
      __m256i weights[Vectors];
      INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
        weights[v] = unpack<Bits>(codes + v * 32, step);
        if (LooksUp) weights[v] = look_up(tile_.lookup, weights[v]);
      }
      INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
        const __m256i x = _mm256_set1_epi32(four_bytes(input + r * kGroup + step * 4));
        INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
          __m256i sum = _mm256_maddubs_epi16(weights[v], x);
          if (kWidensEachStep) {
            sum = _mm256_madd_epi16(sum, multipliers[v]);
            if (step > first) sum = _mm256_add_epi32(sum, sums[r][v]);
          } else if (step > first) {
            sum = _mm256_add_epi16(sum, sums[r][v]);
          } else if (is_centred(CodeBits)) {
            sum = _mm256_add_epi16(sum, _mm256_set1_epi32(starts[r]));
          }
          sums[r][v] = in_order(sum);
        }
      }
      if (Rows > 4) keep_in_memory();
    }
    INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
      const float* stored = tile_.input.scales + run * kIntegerTileRows + r;
      const __m256i of_input = _mm256_castps_si256(_mm256_broadcast_ss(stored));
      INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
        const __m256i sum =
            kWidensEachStep
                ? _mm256_mullo_epi32(sums[r][v], of_input)
                : _mm256_madd_epi16(sums[r][v], _mm256_mullo_epi16(multipliers[v], of_input));
        sums[r][v] = in_order(sum);
      }
    }
    each([&](int r, int v) { totals[r][v] = _mm256_add_epi32(totals[r][v], sums[r][v]); });
    if (Rows > 1) hold_in_memory(totals);
  }

  // The sum over the runs of a multiplier times the activations' sum. Two runs go at once.
  INFERRY_INLINE void weigh_sums(const int8_t* bytes, __m256i (&totals)[Rows][Vectors]) const {
    INFERRY_UNROLL for (Index run = 0; run < kRuns; run += 2, bytes += 2 * run_stride_) {
      const int32_t* sums = tile_.input.starts + run * kIntegerTileRows;
      __m256i pairs[Vectors];
      INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
        const __m128i own = load_eight(bytes + v * 8),
                      next = load_eight(bytes + run_stride_ + v * 8);
        pairs[v] = _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(own, next));
      }
      INFERRY_UNROLL for (int r = 0; r < Rows; ++r) {
        const __m256i x = _mm256_set1_epi32(sums[r]);
        INFERRY_UNROLL for (int v = 0; v < Vectors; ++v) {
          const __m256i sum = _mm256_madd_epi16(pairs[v], x);
          totals[r][v] = in_order(run ? _mm256_add_epi32(totals[r][v], sum) : sum);
        }
      }
    }
  }

  // Eight of the block's scales, or of the offsets that follow them.
  INFERRY_INLINE __m256 load_numbers(Index first) const {
    return matrix_.format.number == Number::kFloat16
               ? load_halves(reinterpret_cast<const Half*>(numbers_) + lane_ + first)
               : _mm256_loadu_ps(reinterpret_cast<const float*>(numbers_) + lane_ + first);
  }

  const Matrix& matrix_;
  const IntegerTile& tile_;
  const uint8_t* const numbers_;  // The block's scales, offsets and multipliers.
  const Index lane_, run_stride_;
  const int8_t* const multipliers_;
};

// As `integer_tile`, with the panel's scales as they are stored, and with any offsets.
template <int Bits, bool LooksUp, int CodeBits, int Steps, int Rows>
INFERRY_NOINLINE void block_tile(const Matrix matrix, Index panel, IntegerTile tile, float* out) {
  constexpr int kVectors = Rows <= 2 ? 4 : 2;
  constexpr Index kRuns = kBlock / 4 / Steps;
  const Index blocks = matrix.columns / kBlock;
  const uint8_t* numbers = matrix.scales + panel * blocks * matrix.block_bytes;
  for (Index i = 0; i < Rows * kPanel; i += kLanes) store(out + i, splat(0));
  for (Index block = 0; block < blocks; ++block, numbers += matrix.block_bytes) {
    for (Index lane = 0; lane < kPanel; lane += 8 * kVectors) {
      BlockPass<Bits, LooksUp, CodeBits, Steps, Rows, kVectors>(matrix, tile, numbers, lane)
          .add_to(out, tile.ahead);
    }
    tile.codes += kBlockGroups * Bits * kStepBytes;
    tile.input.codes += kBlock * kIntegerTileRows;
    tile.input.scales += kRuns * kIntegerTileRows;
    tile.input.starts += kRuns * kIntegerTileRows;
    tile.input.sums += 1;
  }
}

}  // namespace inferry::avx2
