// What an instruction set provides: single-threaded kernels over plain records.
//
// Files that are compiled for one instruction set include this header and no templates from the
// standard library, because the linker may keep their copy of an inline function for everyone.
#pragma once

#include <cstddef>
#include <cstdint>

namespace inferry {

using Index = std::ptrdiff_t;
using Half = uint16_t;              // The bits of an IEEE float16.
enum class Bfloat16 : uint16_t {};  // Those of a bfloat16.

constexpr Index kLanes = 16;        // Floats in the vector that generic kernels are written for.
constexpr Index kPanel = 32;        // Output rows whose weights are stored together.
constexpr Index kGroup = 32;        // Columns whose codes are stored together.
constexpr Index kBlockTokens = 32;  // In a block of the cache, whose keys are one panel.
constexpr Index kSpan = 128;        // Positions under one softmax maximum, aligned to position 0.
constexpr Index kLine = 64;         // Bytes in a cache line.
constexpr Index kMostLevels = 16;   // As many as one byte shuffle can look up.

enum class Number { kFloat16, kBfloat16, kFloat32 };

enum class Coding {
  kFloats,  // data[panel][column][row].
  kWords,   // A weight is an int16 times its row's scale: data[panel][column / 2][row][2].
  kCodes,   // A weight is scale * (code - zero_point) + offset.
};

// How a matrix stores its weights. One affine form holds the values of every file format.
//
// A "step" is the codes of four consecutive columns in all 32 rows, as [row][4] bytes, so that a
// 32-bit lane owns one output. A group is eight steps; 8 / bits of them share their bytes, lowest
// bits first. Codes of 3, 5 or 6 bits are a plane of their low 2 or 4 bits, then one of the rest.
// A code of 1 bit with a zero point stands for -1 or 1. Kernels unpack all such codes as 0 or 2.
//
// Each block of columns has scales[row], then any offsets[row], and then, for each sub-block, int8
// multipliers[row] of the scale and of any offset. With `nibbles`, one byte holds both multipliers,
// as the scale's + 16 * the offset's - 128.
//
// Where the steps between weights are uneven, a code of 3 or 4 bits picks one of `levels`, and a
// weight is scale * level. Kernels look each code up, and go on as with a code of 5 or 8 bits.
// Their multipliers lie within 63 of zero, so that a block's sum fits an int32.
struct Format {
  Coding coding;
  Number number;  // Of the floats; or of the scales and offsets.
  Index bits, zero_point, block, sub_block;
  bool offsets, nibbles;
  bool row_scaled_input;  // An input row has one scale, as BitNet is trained.
  bool has_levels;
  int8_t levels[kMostLevels];
};

// A weight matrix in panels of 32 output rows. Both dimensions are padded with zeros to 32.
struct Matrix {
  const uint8_t *data, *scales;
  Format format;
  Index panels, columns;
  Index block_bytes;  // Of one panel's scales, offsets and multipliers for one block.
  Index run;          // Columns that are summed as integers: 16, 32, or for 1 and 2 bits up to 128.
  // The codes as they are multiplied: those of the format, or what `lookup` turns them into.
  Index code_bits, zero_point;
  uint8_t lookup[kMostLevels];
};

// The largest words, of a weight and of an activation. Their sum is a word too.
constexpr int kLargestWeightWord = 12287, kLargestInputWord = 20479;

// Activations as int8 in [-127, 127], with a scale for each run. `starts` is the first value of a
// run's integer sum: it cancels the weights' zero point, and holds kFloatBias. `sums` are those of
// the runs' values, for the weights' offsets.
//
// For words they are int16, with one scale a row. avx512/paired_words.h and avx2/block_tile.h have
// their own use for the other fields.
//
// Rows lie in tiles, so that a kernel reads one stream at fixed offsets: codes[tile][piece][place]
// has 32 bytes, and scales and starts are [tile][run][place]. A tile has room for as many rows as
// the kernels take at once, of which `height` are used. `sums` are [row][run].
struct QuantizedRows {
  int8_t* codes;
  float* scales;
  int32_t* starts;
  float* sums;
  Index height;
};

// The bits of the float 1.5 * 2^23. Adding an integer below 2^22 gives the bits of that float plus
// the integer, which lets one FMA both convert a sum and scale it.
constexpr int32_t kFloatBiasBits = 0x4B400000;
constexpr float kFloatBias = 12582912.0f;

enum class Activation {
  kNone,
  kGelu,
  kGeluTanh,
  kRelu,
  kReluSquared,
  kSilu,
  kTanh,
  kSigmoid,
  // The two halves of gpt-oss's gated unit.
  kCappedSwish,     // min(x, 7) * sigmoid(1.702 * min(x, 7))
  kClampedPlusOne,  // clamp(x, -7, 7) + 1
};

// out = activation(input * matrix^T + bias) * factor + residual
struct Product {
  Matrix matrix;
  QuantizedRows quantized;         // The input of an integer matrix,
  const float* floats;             // or of a float one, `matrix.columns` apart.
  const float* bias;               // Optional.
  const float *factor, *residual;  // Optional; laid out as `out`.
  Activation activation;
  bool gated;                // A panel is 16 gate rows, then the 16 rows that give their factors,
  Activation up_activation;  // after this.
  float* out;
  Index out_stride;
};

// One key-value head of one layer, as one sequence sees it. A head's size is padded to 32.
//
// With 32 bits, a block has its keys as a float panel [dimension][token], and then its values as
// panels [dimension / 32][token][dimension % 32].
//
// With 16 or 8 bits they are integers, in the pairs that one instruction multiplies and adds. A
// block has its TokenScales, then keys [dimension / 2][token][2], and then values
// [dimension / 32][token / 2][dimension % 32][2].
struct PagedHead {
  uint8_t* base;
  const int32_t* pages;  // That of block i is pages[i * pages_per_block].
  Index pages_per_block, page_bytes, padded_size, bits;
};

// What turns some tokens' integers back into keys and values.
template <Index Tokens>
struct TokenScales {
  float keys[Tokens];
  float value_logs[Tokens], value_inverses[Tokens];  // The scale's log2, and 1 / scale.
};

// Attention for a few consecutive tokens, over all query heads that share one key-value head.
// A row is a (token, query head) pair.
struct QueryTile {
  PagedHead head;
  const float* queries;  // [row][padded_size], already scaled.
  int16_t* words;        // For a cache of integers: the same, quantized,
  float* word_scales;    // with a scale for each row.
  Index tokens, heads, first_position;
  // A token sees `window` positions up to its own, and `ahead` after it, but none from `length` on.
  Index window, ahead, length;
  // Optional. Head h adds bias[h * bias_stride + key's position - query's position] to a score.
  const float* bias;
  Index bias_stride;
};

// Both are [row][kSpan].
struct SpanScratch {
  float* scores;
  int16_t* weights;
};

// Softmax state of each row: its values are sum(exp(score - reference) * value), and `total` is the
// sum of those weights. The reference is near the largest score. A row that has seen no key has a
// total of zero, and a reference far below any score.
struct Partial {
  float* values;             // [row][padded_size]
  float *reference, *total;  // With room for a multiple of 16 rows.
};

constexpr float kNoScore = -1e30f;

// One position of a causal convolution, for a multiple of 16 channels:
// out = activation(bias + the sum of signals[tap] * weights[tap]) * output_gate
struct ConvolvedRow {
  float* const* signals;  // The oldest first. The last is written here, as input * input_gate.
  const float *input, *input_gate, *output_gate;  // The gates are optional.
  const float *weights, *bias;
  Index taps, weight_stride, channels;
  Activation activation;
  float* out;
};

// Consecutive tokens of one head of a gated DeltaNet. Its state S maps a key to a value. For each
// token, S *= decay; then S += key x (value - S key) * rate; and then out = S query.
//
// A state is [value_size / 16][key_size][16], and `value_size` is a multiple of 32.
struct DeltaRun {
  const float *queries, *keys;  // [token][key_stride]
  const float* values;          // [token][value_size], as is `out`.
  const float *decays, *rates;
  Index tokens, key_size, key_stride, value_size;
  const float* state_before;
  float* state_after;  // It may be the same.
  float* out;
};

constexpr Index kLargestReadBlock = 256;
// A panel at a byte a weight, and a float scale and offset for every 16.
constexpr Index kScratchPerColumn = kPanel + kPanel * 2 * sizeof(float) / 16;

struct Kernels {
  const char* name;
  Index code_tile_rows, word_tile_rows;

  // `size` values are real; the rest, up to the next multiple of 32, are zeros.
  void (*rms_norm)(const float* x, const float* weight, float epsilon, Index size, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float epsilon,
                     Index size, float* out);
  void (*quantize_row)(const float* x, const Matrix& matrix, const QuantizedRows& out, Index row);
  // `first_row` begins a tile. `scratch` holds kScratchPerColumn bytes for each of the matrix's
  // columns.
  void (*multiply_panel)(const Product& product, Index panel, Index first_row, Index rows,
                         uint8_t* scratch);
  void (*read_row)(const Matrix& matrix, Index row, float* out);

  // out = activation(x * input_scale) * output_scale, for a multiple of 16 values.
  void (*activate_row)(const float* x, Activation activation, float input_scale, float output_scale,
                       Index size, float* out);
  // out = base + x * factor, for a multiple of 16 values. `base` may be `out`, or null for zeros.
  void (*add_scaled_row)(const float* base, const float* x, float factor, Index size, float* out);
  // Multiplies each `block` values by the Hadamard matrix of that size, in place. It is a power of
  // two from 16 on.
  void (*hadamard_row)(float* x, Index block, Index size);
  void (*convolve_row)(const ConvolvedRow& row);
  void (*delta_rule)(const DeltaRun& run);

  void (*rotate)(float* head, const float* cosines, const float* sines, Index rotated);
  void (*store_token)(const PagedHead& head, Index position, const float* key, const float* value);
  void (*quantize_queries)(const QueryTile& tile);
  // Some row of the tile must see a position of the span.
  void (*attend_span)(const QueryTile& tile, Index span, const SpanScratch& scratch,
                      const Partial& out);
  void (*merge_span)(const Partial& span, Index rows, Index stride, const Partial& into);

  void (*quantize_weights)(const float* weights, const float* importance, Index size, Index bits,
                           uint8_t* codes, Half* scales);
  // Returns the scale. Each 16 words lie `stride` words after the last.
  float (*quantize_words)(const float* x, Index size, int16_t* words, Index stride);

  float (*read_memory)(const float* data, Index size);
  Index (*spin_bytes)(Index rounds, float* sink);
  Index (*spin_floats)(Index rounds, float* sink);
};

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avxvnni {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace inferry
