// Kernels over one row of activations.
#pragma once

#include "generic/math.h"

namespace inferry::INFERRY_ISA {

void rms_norm(const float* x, const float* weight, float epsilon, Index size, float* out) {
  const Index padded = round_up(size, kGroup);
  Floats even = splat(0), odd = splat(0);
  for (Index i = 0; i < padded; i += kGroup) {
    const Floats a = load(x + i), b = load(x + i + kLanes);
    even = multiply_add(a, a, even);
    odd = multiply_add(b, b, odd);
  }
  const Floats scale = splat(1 / sqrtf(sum_of(even + odd) / static_cast<float>(size) + epsilon));
  for (Index i = 0; i < padded; i += kLanes) store(out + i, load(x + i) * scale * load(weight + i));
}

void layer_norm(const float* x, const float* weight, const float* bias, float epsilon, Index size,
                float* out) {
  const Index padded = round_up(size, kGroup);
  Floats sum = splat(0);
  for (Index i = 0; i < padded; i += kLanes) sum = sum + load(x + i);
  const Floats mean = splat(sum_of(sum) / static_cast<float>(size));
  for (Index i = 0; i < padded; i += kLanes) store(out + i, load(x + i) - mean);
  for (Index i = size; i < padded; ++i) out[i] = 0;
  rms_norm(out, weight, epsilon, size, out);
  for (Index i = 0; i < padded; i += kLanes) store(out + i, load(out + i) + load(bias + i));
}

void activate_row(const float* x, Activation activation, float input_scale, float output_scale,
                  Index size, float* out) {
  for (Index i = 0; i < size; i += kLanes) {
    store(out + i, activate(activation, load(x + i) * splat(input_scale)) * splat(output_scale));
  }
}

void add_scaled_row(const float* base, const float* x, float factor, Index size, float* out) {
  for (Index i = 0; i < size; i += kLanes) {
    store(out + i, multiply_add(load(x + i), splat(factor), base ? load(base + i) : splat(0)));
  }
}

struct HadamardOfLanes {
  float signs[kLanes][kLanes] = {};

  constexpr HadamardOfLanes() {
    signs[0][0] = 1;
    for (Index size = 1; size < kLanes; size *= 2) {
      for (Index i = 0; i < size; ++i) {
        for (Index j = 0; j < size; ++j) {
          signs[i][size + j] = signs[size + i][j] = signs[i][j];
          signs[size + i][size + j] = -signs[i][j];
        }
      }
    }
  }
};

// Within a vector it is a small matrix product, and between vectors it is the usual butterflies.
void hadamard_row(float* x, Index block, Index size) {
  static constexpr HadamardOfLanes kHadamard;
  const Floats scale = splat(1 / sqrtf(static_cast<float>(block)));
  for (Index i = 0; i < size; i += kLanes) {
    Floats sum = splat(0);
    INFERRY_UNROLL for (Index lane = 0; lane < kLanes; ++lane) {
      sum = multiply_add(splat(x[i + lane]), load(kHadamard.signs[lane]), sum);
    }
    store(x + i, sum * scale);
  }
  for (Index half = kLanes; half < block; half *= 2) {
    for (Index first = 0; first < size; first += 2 * half) {
      for (Index i = first; i < first + half; i += kLanes) {
        const Floats a = load(x + i), b = load(x + i + half);
        store(x + i, a + b);
        store(x + i + half, a - b);
      }
    }
  }
}

// The sum with x * 0 carries a NaN or an infinity into the result, so that the scale shows it.
INFERRY_INLINE float largest_of(const float* x, Index size) {
  Floats tops[2] = {splat(0), splat(0)}, poisons[2] = {splat(0), splat(0)};
  for (Index i = 0; i < size; i += kGroup) {
    INFERRY_UNROLL for (int v = 0; v < 2; ++v) {
      tops[v] = maximum(tops[v], magnitude(load(x + i + v * kLanes)));
      poisons[v] = multiply_add(load(x + i + v * kLanes), splat(0), poisons[v]);
    }
  }
  return maximum_of(maximum(tops[0], tops[1])) + sum_of(poisons[0] + poisons[1]);
}

// A row is multiplied by `factor` to become integers, and those by `scale` to become the row again.
struct Scaling {
  float factor, scale;
};

// Scales a row so that its length is just below sqrt(2^31). No dot product of two such rows, nor
// any part of one, can then overflow an int32; and an outlier costs the other values few bits.
INFERRY_INLINE Scaling scaling_to_words(const float* x, Index size, float largest_word) {
  const float largest = largest_of(x, size);
  const float shrink = largest > 1e-30f ? 1 / largest : 0.0f;  // Or squares may overflow.
  Floats even = splat(0), odd = splat(0);
  for (Index i = 0; i < size; i += kGroup) {
    const Floats a = load(x + i) * splat(shrink), b = load(x + i + kLanes) * splat(shrink);
    even = multiply_add(a, a, even);
    odd = multiply_add(b, b, odd);
  }
  const float room = 46300 - sqrtf(static_cast<float>(size)) / 2;  // Rounding may lengthen it.
  const float gain = fminf(largest_word, room / sqrtf(fmaxf(1, sum_of(even + odd))));
  return {shrink * gain, largest / gain};
}

template <int Most>
float quantize_words(const float* x, Index size, int16_t* words, Index stride) {
  const Scaling scaling = scaling_to_words(x, size, Most);
  for (Index i = 0; i < size; i += kLanes) {
    const Floats scaled = load(x + i) * splat(scaling.factor);
    store(words + i / kLanes * stride, rounded(clamp(scaled, -Most, Most)));
  }
  return scaling.scale;
}

template <Index Run>
void quantize_runs(const float* x, const Matrix& matrix, const QuantizedRows& out, Index row) {
  const Index runs = matrix.columns / Run;
  const Index first = row / out.height * kIntegerTileRows, place = row % out.height;
  int8_t* codes = out.codes + first * matrix.columns + place * kGroup;
  float *scales = out.scales + first * runs + place, *sums = out.sums + row * runs;
  int32_t* starts = out.starts + first * runs + place;
  const float zero_point = static_cast<float>(matrix.zero_point);
  const bool as_one = matrix.format.row_scaled_input;
  const float whole = largest_of(x, matrix.columns);
#ifdef INFERRY_LIMITED_PAIRS
  const float pairs = pair_weight(matrix);
#endif

  // Two passes, so that no run waits for the one before it to be reduced and divided.
  for (Index r = 0; r < runs; ++r) {
    Floats top = magnitude(load(x + r * Run));
    INFERRY_UNROLL for (Index i = kLanes; i < Run; i += kLanes) {
      top = maximum(top, magnitude(load(x + r * Run + i)));
    }
#ifdef INFERRY_LIMITED_PAIRS
    for (Index i = 0; i < Run && pairs > 0; i += kLanes) {
      top = maximum(top, magnitude(pair_sums(load(x + r * Run + i))) * splat(pairs));
    }
#endif
    sums[r] = as_one ? (whole < 1e-5f ? 1e-5f : whole) : maximum_of(top) + whole * 0;
  }
  for (Index r = 0; r < runs; ++r) {
    const float scale = scales[r * kIntegerTileRows] = sums[r] * (1.0f / 127);
    const Floats inverse = splat(scale > 1e-30f ? 1 / scale : 0.0f);
    Floats sum = splat(0);
    INFERRY_UNROLL for (Index i = 0; i < Run; i += kLanes) {
      const size_t column = r * Run + i;
      const Floats levels = rounded(load(x + column) * inverse);
      store(codes + column / kGroup * kGroup * kIntegerTileRows + column % kGroup, levels);
      sum = i ? sum + levels : levels;
    }
    const float total = sum_of(sum);
    starts[r * kIntegerTileRows] = bits_as<int32_t>(kFloatBias - zero_point * total);
    sums[r] = total * scale;
  }
}

void quantize_row(const float* x, const Matrix& matrix, const QuantizedRows& out, Index row) {
  if (matrix.format.coding == Coding::kWords) {
    auto* words = reinterpret_cast<int16_t*>(out.codes) +
                  row / out.height * kWordTileRows * matrix.columns + row % out.height * kLanes;
    out.scales[row] =
        quantize_words<kLargestInputWord>(x, matrix.columns, words, kWordTileRows * kLanes);
#ifdef INFERRY_PAIRED_WORDS
    out.starts[row] = own_products(words, matrix.columns / kLanes);
#endif
    return;
  }
#ifdef INFERRY_WHOLE_BLOCKS
  if (sums_whole_blocks(matrix)) return quantize_blocks(x, matrix, out, row);
#endif
  const auto quantize = matrix.run == 16   ? quantize_runs<16>
                        : matrix.run == 32 ? quantize_runs<32>
                        : matrix.run == 64 ? quantize_runs<64>
                                           : quantize_runs<128>;
  quantize(x, matrix, out, row);
}

// Rotary embedding of a head's first `rotated` dimensions, in the layout of Hugging Face
// checkpoints: dimension i pairs with i + rotated / 2.
void rotate(float* head, const float* cosines, const float* sines, Index rotated) {
  const Index half = rotated / 2;
  for (Index i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i];
    head[i] = a * cosines[i] - b * sines[i];
    head[half + i] = b * cosines[i] + a * sines[i];
  }
}

}  // namespace inferry::INFERRY_ISA
