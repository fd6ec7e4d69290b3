// The Python module `inferry._native`. Every size is checked here or in an op, before any kernel
// sees a pointer.
#include "bindings/bindings.h"
#include "draw.h"
#include "instruction_sets.h"

namespace inferry {
namespace {

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : usable_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

void init_format(Format* format, Coding coding, Number number, Index bits, Index zero_point,
                 Index block, Index sub_block, bool offsets, bool nibbles, bool row_scaled_input,
                 const std::vector<int8_t>& levels) {
  require(levels.empty() || (bits > 0 && bits <= 4 && Index(levels.size()) == 1 << bits),
          "each code of up to 4 bits must have one level");
  new (format) Format{coding,    number,  bits,    zero_point,       block,
                      sub_block, offsets, nibbles, row_scaled_input, !levels.empty()};
  std::copy(levels.begin(), levels.end(), format->levels);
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
  Index previous = first_position;
  for (const int32_t end : state_ends) {
    require(end > previous && end <= first_position + segment.rows,
            "states' ends must rise, within their sequence");
    previous = end;
  }
  segment.state_ends = std::move(state_ends);
  batch.segments.push_back(std::move(segment));
  batch.tokens.insert(batch.tokens.end(), tokens.begin(), tokens.end());
}

void run_plan(Plan& plan, Pool& pool, const std::map<Index, Array<float, 2>>& arrays,
              std::vector<SequenceArgument> sequences, Ids selected_rows, Index first_op,
              std::optional<Index> end_op, std::vector<Ids> other_ids, int32_t whole_length) {
  Batch batch;
  batch.selected_rows = std::move(selected_rows);
  batch.other_ids = std::move(other_ids);
  for (SequenceArgument& sequence : sequences) add_sequence(batch, sequence);
  if (whole_length) {
    require(batch.segments.size() == 1 &&
                batch.segments[0].first_position + batch.segments[0].rows <= whole_length,
            "a slice must lie within its sequence");
    batch.whole_length = whole_length;
  }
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
  module.attr("OWN_PAGE_PADDING") = Attention::kOwnPagePadding;
  module.def("head_bytes", &Attention::head_bytes, "head_size"_a, "bits"_a);
  module.def("delta_state_bytes", &DeltaNet::state_bytes, "key_size"_a, "value_size"_a);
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
      .value("SILU", Activation::kSilu)
      .value("SIGMOID", Activation::kSigmoid)
      .value("CAPPED_SWISH", Activation::kCappedSwish)
      .value("CLAMPED_PLUS_ONE", Activation::kClampedPlusOne);
  nb::enum_<Combination>(module, "Combination")
      .value("ADD", Combination::kAdd)
      .value("MULTIPLY", Combination::kMultiply)
      .value("SCALE_ROWS", Combination::kScaleRows);
  nb::enum_<Number>(module, "Number")
      .value("float16", Number::kFloat16)
      .value("bfloat16", Number::kBfloat16)
      .value("float32", Number::kFloat32);
  nb::enum_<Coding>(module, "Coding")
      .value("floats", Coding::kFloats)
      .value("words", Coding::kWords)
      .value("codes", Coding::kCodes);

  nb::class_<Format>(module, "Format")
      .def("__init__", &init_format)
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

  nb::class_<Mixture>(module, "Mixture")
      .def(nb::init<Index, Index, Index>(), "routing"_a, "experts"_a, "chosen"_a);

  nb::class_<Plan> plan(module, "Plan");
  bind_ops(plan);
  plan.def(
          "__init__",
          [](Plan* self, const std::string& instruction_set, uint16_t tensors) {
            new (self) Plan(kernels_named(instruction_set), tensors);
          },
          "instruction_set"_a, "tensors"_a)
      .def("run", &run_plan, "pool"_a, "arrays"_a.noconvert(),
           "sequences"_a = std::vector<SequenceArgument>(), "selected_rows"_a = Ids(),
           "first_op"_a = 0, "end_op"_a = nb::none(), "other_ids"_a = std::vector<Ids>(),
           "whole_length"_a = 0)
      .def("trim", &Plan::trim)
      .def("take_profile", [](Plan& plan) {
        std::map<std::string, std::vector<double>> costs;
        for (const auto& [label, cost] : plan.take_profile()) {
          costs[label] = {cost.seconds, cost.bytes, cost.byte_products, cost.float_products};
        }
        return costs;
      });
}
