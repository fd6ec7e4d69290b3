// Checks a matrix's format and sizes, before any kernel sees them.
#pragma once

#include <algorithm>
#include <numeric>

#include "kernels.h"
#include "memory.h"

namespace inferry {

struct MatrixSizes {
  Index data, scales;  // In bytes.
};

inline void check_codes(const Format& format, Index columns) {
  const Index bits = format.bits, sub_block = format.sub_block;
  const bool halves = sub_block == 16;
  require(halves ? bits == 2 || bits == 3 || bits == 6
                 : bits == 1 || bits == 2 || bits == 4 || bits == 5 || bits == 8,
          "no kernel for this bit width");
  require(format.block > 0 && format.block % kGroup == 0 && columns % format.block == 0,
          "the columns must make whole blocks of whole groups");
  require(halves || sub_block == 0 || sub_block == kGroup, "a sub-block has 16 or 32 columns");
  require(!format.nibbles || (sub_block && format.offsets), "nibbles need sub-blocks and offsets");
  const Index middle = Index{1} << (bits - 1);
  require(bits == 8
              ? format.zero_point == middle || (!format.zero_point && format.offsets && !sub_block)
              : format.zero_point >= 0 && format.zero_point <= middle,
          "the zero point is out of range");
}

inline void describe_levels(Matrix& matrix) {
  const Format& format = matrix.format;
  require((format.bits == 3 || format.bits == 4) && !format.zero_point && !format.offsets &&
              !format.row_scaled_input,
          "levels need codes of 3 or 4 bits, with no zero point or offsets");
  const auto [lowest, highest] = std::minmax_element(format.levels, format.levels + kMostLevels);
  const bool is_narrow = format.bits == 4 && *lowest >= -16 && *highest < 16;
  matrix.code_bits = is_narrow ? 5 : 8;
  matrix.zero_point = is_narrow ? 16 : 128;
  for (Index code = 0; code < kMostLevels; ++code) {
    matrix.lookup[code] = static_cast<uint8_t>(format.levels[code] + matrix.zero_point);
  }
}

// A matrix that points nowhere yet.
inline Matrix describe_matrix(const Format& format, Index rows, Index columns) {
  require(rows > 0 && rows < 1 << 24 && rows % kPanel == 0 && columns > 0 && columns < 1 << 24 &&
              columns % kGroup == 0,
          "a matrix's dimensions must be positive multiples of 32");
  Matrix matrix{nullptr, nullptr, format, rows / kPanel, columns, 0, columns};
  const Index number_bytes = format.number == Number::kFloat32 ? 4 : 2;
  if (format.coding == Coding::kCodes) {
    check_codes(format, columns);
    const Index multipliers = format.sub_block ? format.block / format.sub_block : 0;
    matrix.block_bytes = kPanel * (number_bytes * (1 + format.offsets) +
                                   multipliers * (1 + format.offsets - format.nibbles));
    matrix.run = format.sub_block   ? format.sub_block
                 : format.bits <= 2 ? std::gcd(format.block, Index{128})
                                    : kGroup;
    matrix.code_bits = format.bits;
    // Tiles take codes of 8 bits as signed, and any offsets make up for that.
    matrix.zero_point = format.bits == 8 ? 128 : format.zero_point;
    if (format.has_levels) describe_levels(matrix);
  } else {
    const bool words = format.coding == Coding::kWords;
    matrix.format.bits = words ? 16 : 8 * number_bytes;
    matrix.format.block = columns;
    matrix.block_bytes = words ? kPanel * sizeof(float) : 0;
  }
  return matrix;
}

inline MatrixSizes sizes_of(const Matrix& matrix) {
  return {matrix.panels * kPanel * matrix.columns * matrix.format.bits / 8,
          matrix.panels * (matrix.columns / matrix.format.block) * matrix.block_bytes};
}

// Some of a matrix's panels, as a matrix.
inline Matrix panels_of(Matrix matrix, Index first, Index count) {
  matrix.panels = first;
  const MatrixSizes before = sizes_of(matrix);
  matrix.data += before.data, matrix.scales += before.scales, matrix.panels = count;
  return matrix;
}

}  // namespace inferry
