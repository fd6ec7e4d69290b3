// The methods that add ops to a plan. Each checks what does not depend on a run's tensors.
#include "bindings/bindings.h"

namespace inferry {
namespace {

void add_embed(Plan& plan, std::string label, Index output, const OwnedMatrix& matrix,
               bool has_gaps, Index residual, Index ids) {
  const Format& format = matrix.view.format;
  require(format.coding == Coding::kFloats ||
              (format.coding == Coding::kCodes && format.block <= kLargestReadBlock),
          "rows cannot be looked up in this format");
  auto op = std::make_unique<Embed>();
  op->output = output, op->has_gaps = has_gaps, op->matrix = matrix.view;
  op->residual = residual, op->ids = ids;
  plan.add(label, {output, residual}, std::move(op));
}

void add_supplied(Plan& plan, std::string label, Index output, Index input, Index supplied,
                  uint16_t part) {
  auto op = std::make_unique<AddSupplied>();
  op->output = output, op->input = input, op->supplied = supplied, op->part = part;
  plan.add(label, {output, input, supplied}, std::move(op));
}

void add_join_rows(Plan& plan, std::string label, Index output, Index input, int32_t size,
                   Index group, std::optional<Norm> norm) {
  require(size > 0 && group > 0 && group <= 1 << 16, "a group must have rows");
  require(!norm || norm->size == size, "the norm's width is not the rows'");
  auto op = std::make_unique<Normalize>();
  op->output = output, op->input = input, op->size = size, op->group = group;
  op->norm = std::move(norm);
  plan.add(label, {output, input}, std::move(op));
}

void add_normalize(Plan& plan, std::string label, Index output, Index input, const Norm& norm,
                   Index group) {
  add_join_rows(plan, label, output, input, norm.size, group, norm);
}

void add_select(Plan& plan, std::string label, Index output, Index input) {
  auto op = std::make_unique<Select>();
  op->output = output, op->input = input;
  plan.add(label, {output, input}, std::move(op));
}

void add_rotary_table(Plan& plan, std::string label, Index output, FloatVector frequencies,
                      float scale, std::vector<int32_t> axes) {
  require(axes.empty() || axes.size() == frequencies.size(), "each frequency must have one axis");
  for (const int32_t axis : axes) require(axis >= 0, "no such axis");
  auto op = std::make_unique<RotaryTable>();
  op->axes = std::move(axes);
  op->output = output, op->frequencies = copy_of(frequencies), op->scale = scale;
  plan.add(label, {output}, std::move(op));
}

void add_linear(Plan& plan, std::string label, Index output, Index input,
                const std::vector<const OwnedMatrix*>& parts, Index factor, Index residual,
                std::optional<Norm> norm, std::optional<FloatVector> bias, Activation activation,
                bool gated, Activation up_activation) {
  require(!parts.empty(), "a product needs a matrix");
  auto op = std::make_unique<Linear>();
  op->output = output, op->input = input, op->factor = factor, op->residual = residual;
  op->norm = norm, op->activation = activation, op->gated = gated;
  op->up_activation = up_activation;
  for (const OwnedMatrix* part : parts) {
    require(part, "a part is missing");
    op->parts.push_back(part->view);
  }
  if (bias) op->bias = copy_of(*bias);
  plan.add(label, {output, input, factor, residual}, std::move(op));
}

void check_mixture(Index experts, Index chosen) {
  require(chosen > 0 && chosen <= experts && experts < 1 << 16,
          "a token must choose at least one expert, and at most all");
}

void add_route(Plan& plan, std::string label, Index output, Index input, Index chosen,
               FloatVector scales, bool sigmoid, bool normalizes,
               std::optional<FloatVector> choice_bias) {
  check_mixture(scales.size(), chosen);
  require(!choice_bias || (sigmoid && choice_bias->size() == scales.size()),
          "a bias on the choice needs a sigmoid, and a value for each expert");
  auto op = std::make_unique<Route>();
  op->output = output, op->input = input, op->experts = scales.size(), op->chosen = chosen;
  op->sigmoid = sigmoid, op->normalizes = normalizes, op->scales = copy_of(scales);
  if (choice_bias) op->choice_bias = copy_of(*choice_bias);
  plan.add(label, {output, input}, std::move(op));
}

void add_expert_linear(Plan& plan, std::string label, Index output, Index input,
                       const OwnedMatrix& matrix, Mixture mixture, bool reads_slots, Index factor,
                       std::optional<Norm> norm, std::optional<FloatVector> bias,
                       Activation activation, bool gated, Activation up_activation) {
  check_mixture(mixture.experts, mixture.chosen);
  require(matrix.view.panels % (mixture.experts * (gated ? 2 : 1)) == 0,
          "each expert's outputs must be a multiple of 32");
  require(!norm || Index(norm->weight.size()) == matrix.view.columns,
          "the norm's width is not the matrix's");
  require(!bias || Index(bias->size()) == matrix.view.panels * kPanel, "the bias has a wrong size");
  auto op = std::make_unique<ExpertLinear>();
  op->output = output, op->input = input, op->factor = factor, op->matrix = matrix.view;
  op->mixture = mixture, op->reads_slots = reads_slots, op->norm = norm;
  op->activation = activation, op->gated = gated, op->up_activation = up_activation;
  if (bias) op->bias = copy_of(*bias);
  plan.add(label, {output, input, factor, mixture.routing}, std::move(op));
}

void add_mix_experts(Plan& plan, std::string label, Index output, Index input, Mixture mixture,
                     Index residual) {
  check_mixture(mixture.experts, mixture.chosen);
  auto op = std::make_unique<MixExperts>();
  op->output = output, op->input = input, op->residual = residual, op->mixture = mixture;
  plan.add(label, {output, input, residual, mixture.routing}, std::move(op));
}

void add_hadamard(Plan& plan, std::string label, Index output, Index input, Index block,
                  FloatVector signs, std::vector<int32_t> order, bool inverse) {
  const Index width = signs.size();
  require(block >= kLanes && (block & (block - 1)) == 0 && width % block == 0,
          "a rotation's block must be a power of two from 16 on, which divides its width");
  require(order.empty() || Index(order.size()) == width, "the order has a wrong size");
  for (const int32_t column : order) require(column >= 0 && column < width, "no such column");
  auto op = std::make_unique<Hadamard>();
  op->output = output, op->input = input, op->block = block, op->inverse = inverse;
  op->signs = copy_of(signs), op->order = std::move(order);
  plan.add(label, {output, input}, std::move(op));
}

void add_combine(Plan& plan, std::string label, Index output, Index left, Index right,
                 Combination combination) {
  auto op = std::make_unique<Combine>();
  op->output = output, op->left = left, op->right = right, op->combination = combination;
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

void add_convolution(Plan& plan, std::string label, Index output, Index input,
                     Array<const float, 2> weights, FloatVector bias, const OwnedCachePart& state,
                     Activation activation, bool gated) {
  const Index taps = weights.shape(0), width = weights.shape(1);
  require(taps > 0 && taps <= Convolution::kMostTaps, "a convolution has 1 to 16 taps");
  require(width && width % kGroup == 0 && Index(bias.size()) == width,
          "a convolution's channels must be a multiple of 32, with a bias each");
  require(state.view.bytes == (taps - 1) * width * Index(sizeof(float)),
          "the convolution's state has a wrong size");
  auto op = std::make_unique<Convolution>();
  op->output = output, op->input = input, op->taps = taps, op->state = state.view;
  op->activation = activation, op->gated = gated;
  op->weights.assign(weights.data(), weights.data() + weights.size());
  op->bias = copy_of(bias);
  plan.add(label, {output, input}, std::move(op));
}

void add_delta_net(Plan& plan, std::string label, Index output, Index input,
                   const std::vector<const OwnedCachePart*>& states, Index gate, Index rates,
                   Index decays, uint16_t key_heads, uint16_t key_size,
                   std::vector<int32_t> key_head_of, FloatVector decay_scales,
                   FloatVector decay_biases, Norm norm) {
  const size_t heads = states.size();
  require(heads && key_size && norm.size, "a DeltaNet needs heads that are not empty");
  require(
      key_head_of.size() == heads && decay_scales.size() == heads && decay_biases.size() == heads,
      "each value head needs a key head and a decay");
  for (const int32_t head : key_head_of) require(head >= 0 && head < key_heads, "no such key head");
  auto op = std::make_unique<DeltaNet>();
  for (const OwnedCachePart* state : states) {
    require(state && state->view.bytes == DeltaNet::state_bytes(key_size, norm.size),
            "a head's state has a wrong size");
    op->states.push_back(state->view);
  }
  op->output = output, op->input = input, op->gate = gate, op->rates = rates, op->decays = decays;
  op->key_heads = key_heads, op->key_size = key_size, op->value_size = norm.size;
  op->key_head_of = std::move(key_head_of), op->norm = std::move(norm);
  op->decay_scales = copy_of(decay_scales), op->decay_biases = copy_of(decay_biases);
  plan.add(label, {output, input, gate, rates, decays}, std::move(op));
}

void add_attention(Plan& plan, std::string label, Index output, Index input, Index rotary,
                   const OwnedCachePart* cache, Index cache_bits, Index heads, Index kv_heads,
                   Index head_size, float scale, std::optional<Index> window,
                   std::optional<Norm> query_norm, std::optional<Norm> key_norm,
                   std::optional<Norm> value_norm, bool shares_cache, bool selected,
                   bool keys_as_values, std::optional<Index> rotated,
                   std::optional<FloatVector> sinks,
                   std::optional<std::pair<float, Index>> scale_growth, std::optional<bool> causal,
                   std::optional<Array<const float, 2>> distance_bias, bool stores_only) {
  require(kv_heads > 0 && heads > 0 && heads < 1 << 16 && heads % kv_heads == 0,
          "query heads must be a multiple of key-value heads");
  require(head_size > 0 && head_size < 1 << 16, "the head size must be positive");
  if (!rotated) rotated = head_size;
  require(rotary < 0 || (*rotated > 0 && *rotated <= head_size && *rotated % 2 == 0),
          "the rotated dimensions must be even, and within a head");
  require(!window || (*window > 0 && *window <= INT32_MAX), "a window must be positive");
  require(!cache || causal.value_or(true), "attention with a cache must be causal");
  require(!(shares_cache && stores_only), "an op must either store or attend");
  require(!selected || (shares_cache && cache), "keys and values must be stored for every row");
  for (const std::optional<Norm>* norm : {&query_norm, &key_norm, &value_norm}) {
    require(!*norm || (*norm)->size == head_size, "a head's norm must have the head's size");
  }
  require(!sinks || Index(sinks->size()) == heads, "each head must have one sink");
  require(!scale_growth || scale_growth->second > 0, "the scale's period must be positive");
  require(cache_bits == 8 || cache_bits == 16 || cache_bits == 32,
          "the cache holds 8, 16 or 32 bits a value");
  auto op = std::make_unique<Attention>();
  if (cache) {
    require(cache->view.bytes == kv_heads * Attention::head_bytes(head_size, cache_bits),
            "the layer's part of the cache has a wrong size");
    op->cache = cache->view;
  }
  op->cache_bits = cache_bits, op->shares_cache = shares_cache, op->stores_only = stores_only;
  op->output = output, op->input = input, op->rotary = rotary;
  op->heads = heads, op->kv_heads = kv_heads, op->head_size = head_size;
  op->window = window.value_or(INT32_MAX), op->scale = scale;
  op->query_norm = query_norm, op->key_norm = key_norm, op->value_norm = value_norm;
  op->selected = selected, op->keys_as_values = keys_as_values, op->rotated = *rotated;
  std::tie(op->growth, op->growth_period) =
      scale_growth.value_or(std::pair(0.0f, Index{INT32_MAX}));
  if (sinks) op->sinks = copy_of(*sinks);
  op->causal = causal.value_or(cache != nullptr);
  if (distance_bias) {
    const Index distances = distance_bias->shape(1), stride = distances + kBlockTokens;
    require(!cache && Index(distance_bias->shape(0)) == heads && distances % 2 == 1,
            "a bias by distance takes no cache, and has an odd number of values for each head");
    op->bias_reach = (distances + 1) / 2;
    op->distance_bias.resize(heads * stride);
    for (Index head = 0; head < heads; ++head) {
      std::copy_n(distance_bias->data() + head * distances, distances,
                  &op->distance_bias[head * stride]);
    }
  }
  plan.add(label, {output, input, rotary}, std::move(op));
}

}  // namespace

void bind_ops(nb::class_<Plan>& plan) {
  plan.def("embed", &add_embed, "label"_a, "output"_a, "matrix"_a, "has_gaps"_a = false,
           "residual"_a = -1, "ids"_a = -1, nb::keep_alive<1, 4>())
      .def("normalize", &add_normalize, "label"_a, "output"_a, "input"_a, "norm"_a, "group"_a = 1)
      .def("join_rows", &add_join_rows, "label"_a, "output"_a, "input"_a, "size"_a, "group"_a,
           "norm"_a = nb::none())
      .def("add_supplied", &add_supplied, "label"_a, "output"_a, "input"_a, "supplied"_a, "part"_a)
      .def("select", &add_select, "label"_a, "output"_a, "input"_a)
      .def("rotary_table", &add_rotary_table, "label"_a, "output"_a, "frequencies"_a, "scale"_a,
           "axes"_a = std::vector<int32_t>())
      .def("linear", &add_linear, "label"_a, "output"_a, "input"_a, "parts"_a, "factor"_a = -1,
           "residual"_a = -1, "norm"_a = nb::none(), "bias"_a = nb::none(),
           "activation"_a = Activation::kNone, "gated"_a = false,
           "up_activation"_a = Activation::kNone, nb::keep_alive<1, 5>())
      .def("route", &add_route, "label"_a, "output"_a, "input"_a, "chosen"_a, "scales"_a,
           "sigmoid"_a = false, "normalizes"_a = true, "choice_bias"_a = nb::none())
      .def("expert_linear", &add_expert_linear, "label"_a, "output"_a, "input"_a, "matrix"_a,
           "mixture"_a, "reads_slots"_a, "factor"_a = -1, "norm"_a = nb::none(),
           "bias"_a = nb::none(), "activation"_a = Activation::kNone, "gated"_a = false,
           "up_activation"_a = Activation::kNone, nb::keep_alive<1, 5>())
      .def("mix_experts", &add_mix_experts, "label"_a, "output"_a, "input"_a, "mixture"_a,
           "residual"_a = -1)
      .def("hadamard", &add_hadamard, "label"_a, "output"_a, "input"_a, "block"_a, "signs"_a,
           "order"_a = std::vector<int32_t>(), "inverse"_a = false)
      .def("combine", &add_combine, "label"_a, "output"_a, "left"_a, "right"_a, "combination"_a)
      .def("activate", &add_activate, "label"_a, "output"_a, "input"_a, "activation"_a,
           "input_scale"_a, "output_scale"_a)
      .def("slice", &add_slice, "label"_a, "output"_a, "input"_a, "first"_a, "size"_a)
      .def("convolution", &add_convolution, "label"_a, "output"_a, "input"_a, "weights"_a, "bias"_a,
           "state"_a, "activation"_a = Activation::kNone, "gated"_a = false, nb::keep_alive<1, 7>())
      .def("delta_net", &add_delta_net, "label"_a, "output"_a, "input"_a, "states"_a, "gate"_a,
           "rates"_a, "decays"_a, "key_heads"_a, "key_size"_a, "key_head_of"_a, "decay_scales"_a,
           "decay_biases"_a, "norm"_a, nb::keep_alive<1, 5>())
      .def("attention", &add_attention, "label"_a, "output"_a, "input"_a, "rotary"_a,
           "cache"_a.none(), "cache_bits"_a, "heads"_a, "kv_heads"_a, "head_size"_a, "scale"_a,
           "window"_a = nb::none(), "query_norm"_a = nb::none(), "key_norm"_a = nb::none(),
           "value_norm"_a = nb::none(), "shares_cache"_a = false, "selected"_a = false,
           "keys_as_values"_a = false, "rotated"_a = nb::none(), "sinks"_a = nb::none(),
           "scale_growth"_a = nb::none(), "causal"_a = nb::none(), "distance_bias"_a = nb::none(),
           "stores_only"_a = false, nb::keep_alive<1, 6>());
}

}  // namespace inferry
