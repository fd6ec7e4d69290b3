// Floats to codes, and a packed row back to floats.
#pragma once

#include "generic/scales.h"

namespace inferry::INFERRY_ISA {

template <class Weight>
void read_float_row(const Matrix& matrix, Index row, float* out) {
  const Weight* first = reinterpret_cast<const Weight*>(matrix.data) +
                        row / kPanel * matrix.columns * kPanel + row % kPanel;
  for (Index k = 0; k < matrix.columns; k += kLanes) {
    Weight gathered[kLanes];
    for (Index i = 0; i < kLanes; ++i) gathered[i] = first[(k + i) * kPanel];
    store(out + k, load(gathered));
  }
}

// One row's codes of one group, a byte each.
template <int Bits>
void read_codes(const uint8_t* lane, uint8_t* codes) {
  INFERRY_UNROLL for (int step = 0; step < kSteps; ++step) {
    INFERRY_UNROLL for (int i = 0; i < 4; ++i) codes[4 * step + i] = code_at(lane, Bits, step, i);
  }
}

// Not for words, nor for blocks of over kLargestReadBlock columns.
void read_row(const Matrix& matrix, Index row, float* out) {
  const Format& format = matrix.format;
  if (format.coding == Coding::kFloats) {
    if (format.number == Number::kFloat16) return read_float_row<Half>(matrix, row, out);
    if (format.number == Number::kBfloat16) return read_float_row<Bfloat16>(matrix, row, out);
    return read_float_row<float>(matrix, row, out);
  }
  void (*read_group)(const uint8_t*, uint8_t*) = nullptr;
  with_constant<8>(format.bits, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    if constexpr (kBits != 7) read_group = read_codes<kBits>;
  });
  const Index panel = row / kPanel, lane = row % kPanel, group_bytes = format.bits * kStepBytes;
  const uint8_t* group = matrix.data + panel * (matrix.columns / kGroup) * group_bytes + lane * 4;
  float scales[kLargestReadBlock / 16 * kPanel], offsets[kLargestReadBlock / 16 * kPanel];
  for (Index block = 0; block < matrix.columns / format.block; ++block) {
    expand<false>(matrix, panel, block, block + 1, scales, offsets);
    for (Index first = 0; first < format.block; first += kGroup, group += group_bytes) {
      // A row has four bytes in every other line, and is read once.
      for (Index at = 0; at < group_bytes; at += kStepBytes) {
        prefetch(reinterpret_cast<uintptr_t>(group) + kStreamAhead + at);
      }
      uint8_t codes[kGroup];
      int8_t levels[kGroup];
      read_group(group, codes);
      for (Index i = 0; i < kGroup; ++i) {
        levels[i] =
            format.has_levels ? format.levels[codes[i]] : int8_t(codes[i] - matrix.zero_point);
      }
      // Codes of 8 bits were centred to fit, even if the format has no zero point.
      const Floats centre =
          splat(format.has_levels ? 0 : float(matrix.zero_point - format.zero_point));
      for (Index i = 0; i < kGroup; i += kLanes, out += kLanes) {
        const Index at = (first + i) / matrix.run * kPanel + lane;
        const Floats scaled = splat(scales[at]) * (load(levels + i) + centre);
        store(out, scaled + splat(format.offsets ? offsets[at] : 0.0f));
      }
    }
  }
}

// Picks one group's scale. Each lane tries another way to map the extreme weight onto the codes,
// from clipping it to leaving room, and fits its scale by least squares. The smallest error wins.
inline float best_scale(const float* weights, const float* importance, float zero_point) {
  float extreme = 0;
  for (Index i = 0; i < kGroup; ++i) {
    if (fabsf(weights[i]) > fabsf(extreme)) extreme = weights[i];
  }
  if (fabsf(extreme) < 1e-20f) return 0;

  // The codes reach one further below zero than above, so most lanes put the extreme there.
  static constexpr float kOvershoots[kLanes] = {0.0f,  0.2f,  -0.2f, 0.4f, -0.4f, 0.6f,
                                                -0.6f, 0.8f,  -0.8f, 1.0f, -1.0f, 1.3f,
                                                -1.3f, -1.0f, -0.6f, -1.4f};
  static constexpr float kSides[kLanes] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                           -1, -1, -1, -1, -1, 1,  1,  1};
  const Floats inverses = (splat(zero_point) + load(kOvershoots)) * load(kSides);
  Floats products = splat(0), squares = splat(1e-30f);
  for (Index i = 0; i < kGroup; ++i) {
    const Floats weight = splat(weights[i] / extreme);
    const Floats level = clamp(rounded(weight * inverses), -zero_point, zero_point - 1);
    const Floats weighted = level * splat(importance[i]);
    products = multiply_add(weighted, weight, products);
    squares = multiply_add(weighted, level, squares);
  }
  float scales[kLanes], gains[kLanes];
  store(scales, products / squares);
  store(gains, products / squares * products);
  Index best = 0;
  for (Index lane = 1; lane < kLanes; ++lane) {
    if (gains[lane] > gains[best]) best = lane;
  }
  return scales[best] * extreme;
}

// One row of finite weights. `importance` is positive, and weighs each column's squared error.
void quantize_weights(const float* weights, const float* importance, Index size, Index bits,
                      uint8_t* codes, Half* scales) {
  const int zero_code = 1 << (bits - 1);
  const float zero_point = static_cast<float>(zero_code);
  for (Index first = 0; first < size; first += kGroup) {
    const float ideal = best_scale(weights + first, importance + first, zero_point);
    Half stored[kLanes];
    store(stored, clamp(splat(ideal), -kLargestHalf, kLargestHalf));
    *scales++ = stored[0];
    const float scale = first_lane(load(stored));
    const Floats inverse = splat(scale != 0 ? 1 / scale : 0.0f);
    int8_t levels[kGroup];
    for (Index i = 0; i < kGroup; i += kLanes) {
      const Floats level = clamp(load(weights + first + i) * inverse, -zero_point, zero_point - 1);
      store(levels + i, rounded(level));
    }
    for (Index i = 0; i < kGroup; ++i)
      codes[first + i] = static_cast<uint8_t>(levels[i] + zero_code);
  }
}

}  // namespace inferry::INFERRY_ISA
