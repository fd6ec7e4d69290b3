// Integer tiles on NEON with the dot product extension, whose sdot is signed on both sides.
#pragma once

#include "neon/vector.h"

namespace inferry::neon {

// 5 rows by 4 registers are 20 chains. That leaves four for weights, and eight for their unpacking
// and the input.
constexpr int kDotSums = 5;
constexpr int kIntegerTileRows = 5;
constexpr int kWordTileRows = 5, kPairTileRows = 4;
constexpr bool kSignedWeights = true;

// Unpacking adds a quarter to a full tile. From this many rows on, a panel is widened once instead.
constexpr bool widens(Index rows) { return rows >= 20; }

struct Ints {
  int32x4_t v[4];
};

INFERRY_INLINE int8x16_t as_bytes(int32x4_t a) { return vreinterpretq_s8_s32(a); }

INFERRY_INLINE Ints splat_int(int32_t x) { INFERRY_QUARTERS(Ints, vdupq_n_s32(x)); }
INFERRY_INLINE Ints load_ints(const void* p) {
  INFERRY_QUARTERS(Ints, vreinterpretq_s32_s8(vld1q_s8(static_cast<const int8_t*>(p) + 16 * i)));
}
// Two words for each lane.
INFERRY_INLINE Ints load_pairs(const int16_t* p) { return load_ints(p); }
INFERRY_INLINE Ints load_pairs(const int8_t* p) {
  INFERRY_QUARTERS(Ints, vreinterpretq_s32_s16(vmovl_s8(vld1_s8(p + 8 * i))));
}
INFERRY_INLINE void store_ints(void* p, Ints a) {
  INFERRY_UNROLL for (int i = 0; i < 4; ++i)
      vst1q_s8(static_cast<int8_t*>(p) + 16 * i, as_bytes(a.v[i]));
}
// Each byte picks one of the table's sixteen.
INFERRY_INLINE Ints look_up(const uint8_t* table, Ints a) {
  const uint8x16_t entries = vld1q_u8(table);
  INFERRY_QUARTERS(Ints, vreinterpretq_s32_u8(vqtbl1q_u8(entries, vreinterpretq_u8_s32(a.v[i]))));
}
INFERRY_INLINE Ints operator&(Ints a, Ints b) { INFERRY_QUARTERS(Ints, vandq_s32(a.v[i], b.v[i])); }
INFERRY_INLINE Ints operator^(Ints a, Ints b) { INFERRY_QUARTERS(Ints, veorq_s32(a.v[i], b.v[i])); }
INFERRY_INLINE Ints shift_bytes(Ints a, int by) {
  INFERRY_QUARTERS(Ints, by ? vshlq_s32(a.v[i], vdupq_n_s32(-by)) : a.v[i]);
}
INFERRY_INLINE Ints dot_bytes(Ints sum, Ints weights, Ints x) {
  INFERRY_QUARTERS(Ints, vdotq_s32(sum.v[i], as_bytes(weights.v[i]), as_bytes(x.v[i])));
}
// A lane's two words are parted once for all of a tile's rows. All lanes of `x` are the same.
INFERRY_INLINE Ints dot_words(Ints sum, Ints weights, Ints x) {
  const int16x8_t pair = vreinterpretq_s16_s32(x.v[0]);
  INFERRY_QUARTERS(Ints,
                   vmlal_laneq_s16(vmlal_laneq_s16(sum.v[i], vmovn_s32(weights.v[i]), pair, 0),
                                   vshrn_n_s32(weights.v[i], 16), pair, 1));
}
INFERRY_INLINE Floats as_floats(Ints a) { INFERRY_QUARTERS(Floats, vreinterpretq_f32_s32(a.v[i])); }
INFERRY_INLINE Floats to_floats(Ints a) { INFERRY_QUARTERS(Floats, vcvtq_f32_s32(a.v[i])); }

}  // namespace inferry::neon

#include "generic/dot_tile.h"
