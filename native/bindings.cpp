// The Python module `inferry._native`. Every size is checked here or in an op, before any kernel
// sees a pointer.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "draw.h"
#include "instruction_sets.h"
#include "matrix.h"
#include "ops/ops.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace inferry {
namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Bytes = Array<const uint8_t, 1>;
using FloatVector = Array<const float, 1>;

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : usable_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

std::vector<float> copy_of(const FloatVector& values) {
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

void add_embed(Plan& plan, std::string label, Index output, const OwnedMatrix& matrix,
               Index supplied, Index residual, Index ids) {
  const Format& format = matrix.view.format;
  require(format.coding == Coding::kFloats ||
              (format.coding == Coding::kCodes && format.block <= kLargestReadBlock),
          "rows cannot be looked up in this format");
  auto op = std::make_unique<Embed>();
  op->output = output, op->supplied = supplied, op->matrix = matrix.view;
  op->residual = residual, op->ids = ids;
  plan.add(label, {output, supplied, residual}, std::move(op));
}

void add_normalize(Plan& plan, std::string label, Index output, Index input, Norm norm,
                   Index group) {
  require(group > 0 && group < 1 << 16, "a group must have rows");
  auto op = std::make_unique<Normalize>();
  op->output = output, op->input = input, op->norm = std::move(norm), op->group = group;
  plan.add(label, {output, input}, std::move(op));
}

void add_select(Plan& plan, std::string label, Index output, Index input) {
  auto op = std::make_unique<Select>();
  op->output = output, op->input = input;
  plan.add(label, {output, input}, std::move(op));
}

void add_rotary_table(Plan& plan, std::string label, Index output, FloatVector frequencies,
                      float scale) {
  auto op = std::make_unique<RotaryTable>();
  op->output = output, op->frequencies = copy_of(frequencies), op->scale = scale;
  plan.add(label, {output}, std::move(op));
}

void add_linear(Plan& plan, std::string label, Index output, Index input,
                const std::vector<const OwnedMatrix*>& parts, Index factor, Index residual,
                std::optional<Norm> norm, std::optional<FloatVector> bias, Activation activation,
                bool gated) {
  require(!parts.empty(), "a product needs a matrix");
  auto op = std::make_unique<Linear>();
  op->output = output, op->input = input, op->factor = factor, op->residual = residual;
  op->norm = norm, op->activation = activation, op->gated = gated;
  for (const OwnedMatrix* part : parts) {
    require(part, "a part is missing");
    op->parts.push_back(part->view);
  }
  if (bias) op->bias = copy_of(*bias);
  plan.add(label, {output, input, factor, residual}, std::move(op));
}

void add_combine(Plan& plan, std::string label, Index output, Index left, Index right,
                 bool multiplies) {
  auto op = std::make_unique<Combine>();
  op->output = output, op->left = left, op->right = right, op->multiplies = multiplies;
  plan.add(label, {output, left, right}, std::move(op));
}

void add_activate(Plan& plan, std::string label, Index output, Index input, Activation activation,
                  float input_scale, float output_scale) {
  auto op = std::make_unique<Activate>();
  op->output = output, op->input = input, op->activation = activation;
  op->input_scale = input_scale, op->output_scale = output_scale;
  plan.add(label, {output, input}, std::move(op));
}

void add_slice(Plan& plan, std::string label, Index output, Index input, int32_t first,
               int32_t size) {
  require(first >= 0 && size > 0, "a slice must have columns");
  auto op = std::make_unique<Slice>();
  op->output = output, op->input = input, op->first = first, op->size = size;
  plan.add(label, {output, input}, std::move(op));
}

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

void add_convolution(Plan& plan, std::string label, Index output, Index input,
                     Array<const float, 2> weights, FloatVector bias, const OwnedCachePart& state) {
  const Index taps = weights.shape(0), width = weights.shape(1);
  require(taps > 0 && taps <= Convolution::kMostTaps, "a convolution has 1 to 16 taps");
  require(width && width % kGroup == 0 && Index(bias.size()) == width,
          "a convolution's channels must be a multiple of 32, with a bias each");
  require(state.view.bytes == (taps - 1) * width * Index(sizeof(float)),
          "the convolution's state has a wrong size");
  auto op = std::make_unique<Convolution>();
  op->output = output, op->input = input, op->taps = taps, op->state = state.view;
  op->weights.assign(weights.data(), weights.data() + weights.size());
  op->bias = copy_of(bias);
  plan.add(label, {output, input}, std::move(op));
}

void add_attention(Plan& plan, std::string label, Index output, Index input, Index rotary,
                   const OwnedCachePart* cache, Index cache_bits, Index heads, Index kv_heads,
                   Index head_size, float scale, std::optional<Index> window,
                   std::optional<Norm> query_norm, std::optional<Norm> key_norm,
                   bool shares_cache) {
  require(kv_heads > 0 && heads > 0 && heads < 1 << 16 && heads % kv_heads == 0,
          "query heads must be a multiple of key-value heads");
  require(head_size > 0 && head_size < 1 << 16 && (rotary < 0 || head_size % 2 == 0),
          "the head size must be positive, and even if it is rotated");
  require(!window || (*window > 0 && cache), "a window must be positive, and needs a cache");
  require(!shares_cache || cache, "only keys and values in a cache can be shared");
  require(
      (!query_norm || query_norm->size == head_size) && (!key_norm || key_norm->size == head_size),
      "a head's norm must have the head's size");
  require(cache_bits == 16 || cache_bits == 32, "the cache holds 16 or 32 bits a value");
  auto op = std::make_unique<Attention>();
  if (cache) {
    require(cache->view.bytes == kv_heads * Attention::head_bytes(head_size, cache_bits),
            "the layer's part of the cache has a wrong size");
    op->cache = cache->view;
  }
  op->cache_bits = cache_bits, op->shares_cache = shares_cache;
  op->output = output, op->input = input, op->rotary = rotary;
  op->heads = heads, op->kv_heads = kv_heads, op->head_size = head_size;
  op->window = window.value_or(INT32_MAX), op->scale = scale;
  op->query_norm = query_norm, op->key_norm = key_norm;
  plan.add(label, {output, input, rotary}, std::move(op));
}

using Ids = std::vector<int32_t>;
// Tokens, the position of the first, a page table for each group, and the ends of saved states.
using SequenceArgument = std::tuple<Ids, int32_t, std::vector<Ids>, Ids>;

void add_sequence(Batch& batch, SequenceArgument& sequence) {
  auto& [tokens, first_position, tables, state_ends] = sequence;
  require(first_position >= 0, "a position is negative");
  Segment segment{Index(batch.tokens.size()), Index(tokens.size()), first_position};
  for (Ids& pages : tables) {
    Index first_present = 0;
    for (size_t at = 0; at < pages.size(); ++at) {
      if (pages[at] < 0) first_present = at + 1;
      batch.highest_page = std::max<Index>(batch.highest_page, pages[at]);
    }
    segment.tables.push_back({std::move(pages), first_present});
  }
  for (const int32_t end : state_ends) {
    require(end > first_position && end <= first_position + segment.rows,
            "a state's end is outside its sequence");
  }
  segment.state_ends = std::move(state_ends);
  batch.segments.push_back(std::move(segment));
  batch.tokens.insert(batch.tokens.end(), tokens.begin(), tokens.end());
}

void run_plan(Plan& plan, Pool& pool, const std::map<Index, Array<float, 2>>& arrays,
              std::vector<SequenceArgument> sequences, Ids selected_rows, Index first_op,
              std::optional<Index> end_op, std::vector<Ids> other_ids) {
  Batch batch;
  batch.selected_rows = std::move(selected_rows);
  batch.other_ids = std::move(other_ids);
  for (SequenceArgument& sequence : sequences) add_sequence(batch, sequence);
  std::vector<Binding> bindings;
  for (const auto& [tensor, array] : arrays) {
    bindings.push_back({tensor, array.data(), Index(array.shape(0)), Index(array.shape(1))});
  }
  nb::gil_scoped_release released;
  plan.run(pool, batch, bindings, first_op, end_op.value_or(plan.size()));
}

void quantize(const std::string& instruction_set, Pool& pool, Array<const float, 2> weights,
              FloatVector importance, Index bits, Array<uint8_t, 2> codes, Array<Half, 2> scales) {
  const Kernels& kernels = kernels_named(instruction_set);
  const size_t rows = weights.shape(0), size = weights.shape(1), groups = size / kGroup;
  require(bits >= 2 && bits <= 8, "codes have 2 to 8 bits");
  require(size % kGroup == 0 && importance.size() == size && codes.size() == rows * size &&
              scales.size() == rows * groups,
          "the arrays' sizes do not agree");
  nb::gil_scoped_release released;
  pool.run(rows, [&](Index row, int) {
    kernels.quantize_weights(weights.data() + row * size, importance.data(), size, bits,
                             codes.data() + row * size, scales.data() + row * groups);
  });
}

void quantize_words(const std::string& instruction_set, Array<const float, 2> weights,
                    Array<int16_t, 2> words, Array<float, 1> scales) {
  const Kernels& kernels = kernels_named(instruction_set);
  const size_t size = weights.shape(1);
  require(size && size % kGroup == 0 && words.size() == weights.size() &&
              scales.size() == weights.shape(0),
          "the arrays' sizes do not agree");
  for (size_t row = 0; row < scales.size(); ++row) {
    scales(row) = kernels.quantize_words(weights.data() + row * size, size,
                                         words.data() + row * size, kLanes);
  }
}

double read_memory(const std::string& instruction_set, Pool& pool, Array<const float, 2> rows) {
  const Kernels& kernels = kernels_named(instruction_set);
  const Index size = rows.shape(1);
  require(size % (4 * kLanes) == 0, "a row's size must be a multiple of 64");
  std::vector<float> sums(rows.shape(0));
  nb::gil_scoped_release released;
  pool.run(sums.size(), [&](Index row, int) {
    sums[row] = kernels.read_memory(rows.data() + row * size, size);
  });
  double total = 0;
  for (const float sum : sums) total += sum;
  return total;
}

Index spin(const std::string& instruction_set, Pool& pool, bool bytes, Index tasks, Index rounds) {
  const Kernels& kernels = kernels_named(instruction_set);
  std::atomic<Index> products{0};
  nb::gil_scoped_release released;
  pool.run(tasks, [&](Index, int) {
    float sink = 0;
    products += (bytes ? kernels.spin_bytes : kernels.spin_floats)(rounds, &sink);
  });
  return products;
}

}  // namespace
}  // namespace inferry

NB_MODULE(_native, module) {
  using namespace inferry;
  module.attr("PANEL") = kPanel;
  module.attr("GROUP") = kGroup;
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  module.attr("MOST_TAPS") = Convolution::kMostTaps;
  module.def("head_bytes", &Attention::head_bytes, "head_size"_a, "bits"_a);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("quantize", &quantize, "instruction_set"_a, "pool"_a, "weights"_a, "importance"_a,
             "bits"_a, "codes"_a.noconvert(), "scales"_a.noconvert());
  module.def("quantize_words", &quantize_words, "instruction_set"_a, "weights"_a,
             "words"_a.noconvert(), "scales"_a.noconvert());
  module.def("read_memory", &read_memory, "instruction_set"_a, "pool"_a, "rows"_a.noconvert());
  module.def(
      "draw",
      [](FloatVector weights, double share) { return draw(weights.data(), weights.size(), share); },
      "weights"_a, "share"_a);
  module.def("spin", &spin, "instruction_set"_a, "pool"_a, "bytes"_a, "tasks"_a, "rounds"_a);

  nb::enum_<Activation>(module, "Activation")
      .value("NONE", Activation::kNone)
      .value("GELU", Activation::kGelu)
      .value("GELU_TANH", Activation::kGeluTanh)
      .value("RELU", Activation::kRelu)
      .value("TANH", Activation::kTanh)
      .value("RELU_SQUARED", Activation::kReluSquared)
      .value("SILU", Activation::kSilu);
  nb::enum_<Number>(module, "Number")
      .value("float16", Number::kFloat16)
      .value("bfloat16", Number::kBfloat16)
      .value("float32", Number::kFloat32);
  nb::enum_<Coding>(module, "Coding")
      .value("floats", Coding::kFloats)
      .value("words", Coding::kWords)
      .value("codes", Coding::kCodes);

  nb::class_<Format>(module, "Format")
      .def(nb::init<Coding, Number, Index, Index, Index, Index, bool, bool, bool>())
      .def("sizes", [](const Format& format, Index rows, Index columns) {
        const MatrixSizes sizes = sizes_of(describe_matrix(format, rows, columns));
        return std::pair(sizes.data, sizes.scales);
      });

  nb::class_<Pool>(module, "Pool")
      .def(nb::new_([](int threads) { return new Pool(threads); }), "threads"_a)
      .def_prop_ro("threads", &Pool::threads)
      .def_prop_rw("active", &Pool::active, &Pool::set_active);

  nb::class_<OwnedMatrix>(module, "Matrix")
      .def(nb::init<const Format&, Index, Index, Bytes, Bytes>(), "format"_a, "rows"_a, "columns"_a,
           "data"_a.noconvert(), "scales"_a.noconvert());

  nb::class_<OwnedCachePart>(module, "CachePart")
      .def(nb::init<Array<uint8_t, 2>, uint16_t, uint16_t, uint16_t, Index, Index>(),
           "pool"_a.noconvert(), "group"_a, "pages_per_block"_a, "page_in_block"_a, "offset"_a,
           "bytes"_a);

  nb::class_<Norm>(module, "Norm")
      .def(
          "__init__",
          [](Norm* self, FloatVector weight, float epsilon, std::optional<FloatVector> bias) {
            new (self) Norm(copy_of(weight), bias ? copy_of(*bias) : std::vector<float>(), epsilon);
          },
          "weight"_a, "epsilon"_a, "bias"_a = nb::none());

  nb::class_<Plan>(module, "Plan")
      .def(
          "__init__",
          [](Plan* self, const std::string& instruction_set, uint16_t tensors) {
            new (self) Plan(kernels_named(instruction_set), tensors);
          },
          "instruction_set"_a, "tensors"_a)
      .def("embed", &add_embed, "label"_a, "output"_a, "matrix"_a, "supplied"_a = -1,
           "residual"_a = -1, "ids"_a = -1, nb::keep_alive<1, 4>())
      .def("normalize", &add_normalize, "label"_a, "output"_a, "input"_a, "norm"_a, "group"_a = 1)
      .def("select", &add_select, "label"_a, "output"_a, "input"_a)
      .def("rotary_table", &add_rotary_table, "label"_a, "output"_a, "frequencies"_a, "scale"_a)
      .def("linear", &add_linear, "label"_a, "output"_a, "input"_a, "parts"_a, "factor"_a = -1,
           "residual"_a = -1, "norm"_a = nb::none(), "bias"_a = nb::none(),
           "activation"_a = Activation::kNone, "gated"_a = false, nb::keep_alive<1, 5>())
      .def("combine", &add_combine, "label"_a, "output"_a, "left"_a, "right"_a, "multiplies"_a)
      .def("activate", &add_activate, "label"_a, "output"_a, "input"_a, "activation"_a,
           "input_scale"_a, "output_scale"_a)
      .def("slice", &add_slice, "label"_a, "output"_a, "input"_a, "first"_a, "size"_a)
      .def("convolution", &add_convolution, "label"_a, "output"_a, "input"_a, "weights"_a, "bias"_a,
           "state"_a, nb::keep_alive<1, 7>())
      .def("attention", &add_attention, "label"_a, "output"_a, "input"_a, "rotary"_a,
           "cache"_a.none(), "cache_bits"_a, "heads"_a, "kv_heads"_a, "head_size"_a, "scale"_a,
           "window"_a = nb::none(), "query_norm"_a = nb::none(), "key_norm"_a = nb::none(),
           "shares_cache"_a = false, nb::keep_alive<1, 6>())
      .def("run", &run_plan, "pool"_a, "arrays"_a.noconvert(),
           "sequences"_a = std::vector<SequenceArgument>(), "selected_rows"_a = Ids(),
           "first_op"_a = 0, "end_op"_a = nb::none(), "other_ids"_a = std::vector<Ids>())
      .def("trim", &Plan::trim)
      .def("take_profile", [](Plan& plan) {
        std::map<std::string, std::vector<double>> costs;
        for (const auto& [label, cost] : plan.take_profile()) {
          costs[label] = {cost.seconds, cost.bytes, cost.byte_products, cost.float_products};
        }
        return costs;
      });
}
