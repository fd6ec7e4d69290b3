// What the parts of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "matrix.h"
#include "ops/ops.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace inferry {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Bytes = Array<const uint8_t, 1>;
using FloatVector = Array<const float, 1>;

inline std::vector<float> copy_of(const FloatVector& values) {
  return {values.data(), values.data() + values.size()};
}

// A matrix with the arrays that it points into.
struct OwnedMatrix {
  OwnedMatrix(const Format& format, Index rows, Index columns, Bytes data, Bytes scales)
      : data(data), scales(scales), view(describe_matrix(format, rows, columns)) {
    require(Index(data.size()) == sizes_of(view).data, "the weights have a wrong size");
    require(Index(scales.size()) == sizes_of(view).scales, "the scales have a wrong size");
    view.data = data.data(), view.scales = scales.data();
  }
  Bytes data, scales;
  Matrix view;
};

// A layer's part of the cache, with the pool that it points into.
struct OwnedCachePart {
  OwnedCachePart(Array<uint8_t, 2> pool, uint16_t group, uint16_t pages_per_block,
                 uint16_t page_in_block, Index offset, Index bytes)
      : pool(pool) {
    const Index pages = pool.shape(0), page_bytes = pool.shape(1);
    require(page_in_block < pages_per_block, "the block has no such page");
    require(pages && page_bytes % kLine == 0 && offset >= 0 && offset % kLine == 0 && bytes >= 0 &&
                bytes <= page_bytes - offset,
            "the layer does not fit the cache's pages");
    view = {pool.data() + offset, pages, page_bytes, group, pages_per_block, page_in_block, bytes};
  }
  Array<uint8_t, 2> pool;
  CachePart view;
};

// Gives the class a method that adds each kind of op.
void bind_ops(nb::class_<Plan>& plan);

}  // namespace inferry
