// What the ops that multiply by a matrix have in common.
#pragma once

#include "matrix.h"
#include "plan.h"

namespace inferry {

// Of one row, as the matrix takes it.
inline Index input_bytes(const Matrix& matrix) {
  const Coding coding = matrix.format.coding;
  return matrix.columns * (coding == Coding::kCodes ? 1 : coding == Coding::kWords ? 2 : 4);
}

// With fewer rows than this in a block, fetching the weights again would show.
constexpr Index kFewestBlockRows = 48;

// A block of input rows meets every panel in turn, so it should stay in the second-level cache.
inline Index blocks_for(const Matrix& matrix, Index rows) {
  constexpr Index kBlockBytes = 384 * 1024;
  return divide_up(rows, std::max(kFewestBlockRows, kBlockBytes / input_bytes(matrix)));
}

struct RowRange {
  Index first, count;
};

// One of so many blocks, each of whole tiles.
inline RowRange block_of(const Product& product, Index rows, Index block, Index blocks) {
  const Index height = std::max<Index>(1, product.quantized.height);
  const Index tiles = divide_up(rows, height), first = tiles * block / blocks * height;
  return {first, std::min(rows, tiles * (block + 1) / blocks * height) - first};
}

// How some rows lie in memory, once they are quantized for a matrix.
class QuantizedLayout {
 public:
  QuantizedLayout(const Kernels& kernels, const Matrix& matrix, Index rows)
      : room(matrix.format.coding == Coding::kWords ? kernels.word_tile_rows
                                                    : kernels.code_tile_rows),
        runs(matrix.columns / matrix.run),
        row_bytes(input_bytes(matrix)),
        rows_(rows),
        tiles_(divide_up(rows, room)) {}

  Index bytes() const {
    constexpr Index kRunBytes = 2 * sizeof(float) + sizeof(int32_t);  // A scale, a sum and a start.
    return round_up(tiles_ * room * (row_bytes + runs * kRunBytes), kLine);
  }

  QuantizedRows at(int8_t* memory) const {
    const Index places = tiles_ * room;
    auto* scales = reinterpret_cast<float*>(memory + places * row_bytes);
    auto* starts = reinterpret_cast<int32_t*>(scales + places * runs);
    // Tiles are of one height: with room for 6, 8 rows are 4 and 4.
    return {memory, scales, starts, scales + 2 * places * runs, divide_up(rows_, tiles_)};
  }

  const Index room, runs, row_bytes;

 private:
  const Index rows_, tiles_;
};

inline void count_product(const Step& step, const Matrix& matrix, Index rows) {
  const double products = double(rows) * matrix.panels * kPanel * matrix.columns;
  step.cost->bytes += sizes_of(matrix).data + sizes_of(matrix).scales;
  if (matrix.format.coding == Coding::kFloats) {
    step.cost->float_products += products;
  } else {  // An instruction takes half as many words as bytes.
    step.cost->byte_products += matrix.format.coding == Coding::kWords ? 2 * products : products;
  }
}

}  // namespace inferry
