#include "operands.h"

#include <algorithm>
#include <bit>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace mobe {
namespace {

constexpr int64_t kLargestSize = int64_t{1} << 24;  // of any one axis; keeps products in range
constexpr int64_t kMostHeads = 4096;                // a chunk's rows are counted in 32 bits

using Shape = std::initializer_list<int64_t>;

// An input's name in parts, joined only if there is something to report.
struct Name {
  const char* projection;
  const char* matrix;
  const char* part;
};

[[noreturn]] void refuse(Name name, const std::string& fault) {
  throw std::invalid_argument(std::string(name.projection) + name.matrix + name.part + " " + fault);
}

std::string describe(std::span<const int64_t> shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

int64_t checked_size(int64_t size, Name name) {
  if (size < 1 || size > kLargestSize) refuse(name, "has the size " + std::to_string(size));
  return size;
}

int64_t axis(const Tensor& tensor, size_t position, Name name) {
  if (!tensor) refuse(name, "is missing");
  if (position >= tensor.shape.size()) refuse(name, "has too few axes");
  return checked_size(tensor.shape[position], name);
}

template <class T>
const T* data(const Tensor& tensor, ElementType type, std::span<const int64_t> shape, Name name) {
  if (!tensor) refuse(name, "is missing");
  if (tensor.type != type) refuse(name, "has the wrong element type");
  if (!std::ranges::equal(tensor.shape, shape)) {
    refuse(name, "has the shape " + describe(tensor.shape) + ", not " + describe(shape));
  }
  if (reinterpret_cast<uintptr_t>(tensor.data) % alignof(T)) refuse(name, "is misaligned");
  return static_cast<const T*>(tensor.data);
}

// `experts` is 0 for a matrix that has no such axis.
Matrix matrix(std::span<const Tensor> inputs, int64_t experts, int64_t panels, int64_t blocks,
              int64_t group_size, const char* projection, const char* kind) {
  const auto shape = [&](const Shape& sizes) { return std::span(sizes).subspan(experts ? 0 : 1); };
  const Name weight_name{projection, kind, "weight"}, scale_name{projection, kind, "scale"};
  const Name levels_name{projection, kind, "levels"};
  const Tensor &weight = inputs[0], &scale = inputs[1], &levels = inputs[2];
  using enum ElementType;
  const bool known = weight.type == kUint8 || weight.type == kHalf || weight.type == kBfloat;
  Matrix result{.type = known ? weight.type : kFloat, .panels = panels, .blocks = blocks};
  const int64_t lane = 4 / result.element_bytes();
  result.bits = int(result.quantised() ? axis(weight, experts ? 3 : 2, weight_name) : kTile / lane);
  if (result.quantised() && (result.bits < 2 || result.bits == 7 || result.bits > 8)) {
    refuse(weight_name, "has " + std::to_string(result.bits) + " bits, not 2 to 6 or 8");
  }
  result.tiles = data<std::byte>(
      weight, result.type, shape({experts, panels, blocks, result.bits, kTile, lane}), weight_name);
  if (reinterpret_cast<uintptr_t>(result.tiles) % result.element_bytes()) {
    refuse(weight_name, "is misaligned");
  }
  if (result.bits < 8) {
    const int64_t count = int64_t{1} << result.bits;
    result.level_table = data<uint8_t>(levels, kUint8, Shape{count}, levels_name);
    if (levels.on_host) std::copy_n(result.level_table, count, result.levels);
  } else if (levels) {
    refuse(levels_name, "is given for weights of 8 bits or more");
  }
  if (!result.quantised()) {
    if (scale) refuse(scale_name, "is given for weights that are not uint8");
    return result;
  }
  if (group_size < kTile || group_size > kLargestSize ||
      !std::has_single_bit(uint64_t(group_size))) {
    refuse({"", "", "group_size"}, "must be 32 times a power of two");
  }
  result.group_shift = std::countr_zero(uint64_t(group_size / kTile));
  result.groups = ((blocks - 1) >> result.group_shift) + 1;
  result.scales = data<uint16_t>(scale, ElementType::kHalf,
                                 shape({experts, panels, result.groups, kTile}), scale_name);
  return result;
}

const int32_t* checked_index(const Tensor& usage, Shape shape, int64_t pool_blocks, Name name) {
  const int32_t* index = data<int32_t>(usage, ElementType::kInt32, shape, name);
  if (!usage.on_host) return index;
  uint32_t largest = 0;  // unsigned, so that a negative index counts as huge
  for (int32_t block : std::span(index, usage.shape[0] * usage.shape[1])) {
    largest = std::max(largest, uint32_t(block));
  }
  if (largest >= pool_blocks) refuse(name, "points outside the pool");
  return index;
}

Projection projection(std::span<const Tensor> inputs, int64_t experts, int64_t out, int64_t in,
                      bool pool_first, int64_t group_size, Activation activation,
                      const char* name) {
  const auto own = inputs.first(kMatrixInputs), pool = inputs.subspan(kMatrixInputs, kMatrixInputs);
  const Tensor& usage = inputs[2 * kMatrixInputs];
  const int64_t panels = tiles_for(out), blocks = tiles_for(in);
  Projection result;
  if (!pool[0] && !pool[1] && !pool[2] && !usage) {
    result.own = matrix(own, experts, panels, blocks, group_size, name, "");
    return result;
  }
  const Name usage_name{name, "", "usage"}, pool_name{name, "pool_", "weight"};
  const int64_t columns = axis(usage, 1, usage_name);
  const int64_t size = axis(pool[0], pool_first ? 0 : 1, pool_name);
  result.pool_first = pool_first;
  result.activation = activation;
  if (activation == Activation::kAbsent) {
    result.index = checked_index(usage, {experts, columns}, size, usage_name);
  } else {
    result.mixing = data<float>(usage, ElementType::kFloat, Shape{experts, columns}, usage_name);
    result.bases = columns;
    if (size % columns) refuse(pool_name, "does not hold " + std::to_string(columns) + " bases");
  }
  const int64_t rank = result.rank_blocks = result.mixing ? size / columns : columns;
  if (pool_first) {
    result.pool = matrix(pool, 0, size, blocks, group_size, name, "pool_");
    result.own = matrix(own, experts, panels, rank, group_size, name, "");
  } else {
    result.own = matrix(own, experts, rank, blocks, group_size, name, "");
    result.pool = matrix(pool, 0, panels, size, group_size, name, "pool_");
  }
  if (result.pool.type != result.own.type) refuse(pool_name, "mixes weights of different types");
  return result;
}

Hidden hidden_states(const Tensor& tensor) {
  const Name name{"", "", "hidden"};
  const bool is_short = tensor.type == ElementType::kHalf || tensor.type == ElementType::kBfloat;
  if (is_short && !tensor.on_host) {
    return {data<uint16_t>(tensor, tensor.type, tensor.shape, name), tensor.type};
  }
  return {data<float>(tensor, ElementType::kFloat, tensor.shape, name), ElementType::kFloat};
}

// Each of its `count` values is from 0 to below `limit`.
const int64_t* checked_numbers(const Tensor& tensor, int64_t count, int64_t limit, const char* kind,
                               Name name) {
  const int64_t* numbers = data<int64_t>(tensor, ElementType::kInt64, tensor.shape, name);
  for (int64_t number : std::span(numbers, tensor.on_host ? count : 0)) {
    if (number < 0 || number >= limit) {
      refuse(name, "holds " + std::to_string(number) + ", which is not " + kind);
    }
  }
  return numbers;
}

// The product of all axes but the last.
int64_t token_count(const Tensor& tensor) {
  int64_t count = 1;
  for (int64_t size : tensor.shape.first(tensor.shape.size() - 1)) count *= size;
  return count;
}

int64_t last_axis(const Tensor& tensor, Name name) {
  return axis(tensor, tensor.shape.size() - 1, name);
}

}  // namespace

AttentionOperands attention_operands(std::span<const Tensor> inputs, int64_t heads, int64_t window,
                                     int64_t value_size) {
  const Name query{"", "", "query"}, past_key{"", "", "past_key"}, last{"", "", "last"};
  const auto floats = [&](size_t i, const Shape& shape, const char* name) {
    return data<float>(inputs[i], ElementType::kFloat, shape, {"", "", name});
  };
  AttentionOperands result{};
  const int64_t rows = result.rows = axis(inputs[0], 0, query);
  const int64_t length = result.length = axis(inputs[0], 1, query);
  const int64_t cached_heads = result.cached_heads = axis(inputs[3], 1, past_key);
  const int64_t size = result.head_size = axis(inputs[3], 3, past_key);
  const int64_t past = result.past_capacity = inputs[3].shape[2];  // may be 0
  const int64_t total = result.total_length = axis(inputs[6], 1, {"", "", "bias"});
  result.heads = checked_size(heads, {"", "", "num_heads"});
  if (heads % cached_heads) refuse(past_key, "has heads that do not divide num_heads");
  if (size > kLargestHead || size % 8) {
    refuse(past_key, "needs a head size that 8 divides, up to " + std::to_string(kLargestHead));
  }
  const bool is_half = inputs[3].type == ElementType::kHalf;
  result.cache_type = is_half ? ElementType::kHalf : ElementType::kFloat;
  const auto cached = [&](size_t i, const char* name) -> const void* {
    const Shape shape{rows, cached_heads, past, size};
    if (!is_half) return floats(i, shape, name);
    return data<uint16_t>(inputs[i], ElementType::kHalf, shape, {"", "", name});
  };
  if (length > total) refuse(last, "has no room for the new tokens: check attention_mask");
  result.window = window > 0 ? std::min(window, total) : total;
  result.capacity = std::max(past, total);
  result.query = floats(0, {rows, length, heads * size}, "query");
  result.keys = {floats(1, {rows, length, cached_heads * size}, "key"), cached(3, "past_key")};
  result.value_size = value_size ? value_size : size;
  if (!value_size) {
    result.values = {floats(2, {rows, length, cached_heads * size}, "value"),
                     cached(4, "past_value")};
  } else if (value_size < 0 || value_size > size || inputs[2] || inputs[4]) {
    refuse({"", "", "value_size"}, "must lie within a key, and replaces the values");
  }
  if (inputs[7]) result.sinks = floats(7, {heads}, "sinks");
  result.last = data<int32_t>(inputs[5], ElementType::kInt32, Shape{rows}, last);
  result.bias = floats(6, {rows, total}, "bias");
  for (int64_t row = 0; inputs[5].on_host && row < rows; ++row) {
    const int64_t before = result.past_length(row);
    if (before < 0 || before > past || before + length > total) {
      refuse(last, "does not fit the past and the new tokens: check attention_mask");
    }
  }
  return result;
}

LookupOperands lookup_operands(std::span<const Tensor> inputs, int64_t rows, int64_t columns,
                               int64_t group_size) {
  const Name ids{"", "", "ids"};
  const int64_t panels = tiles_for(checked_size(rows, {"", "", "rows"}));
  const int64_t blocks = tiles_for(checked_size(columns, {"", "", "features"}));
  const int64_t count = last_axis(inputs[0], ids) * token_count(inputs[0]);
  return {checked_numbers(inputs[0], count, rows, "a token", ids), count, rows, columns,
          matrix(inputs.subspan(1), 0, panels, blocks, group_size, "", "")};
}

LinearOperands linear_operands(std::span<const Tensor> inputs, int64_t heads, int64_t out,
                               int64_t group_size) {
  const Name hidden{"", "", "hidden"};
  const int64_t in = last_axis(inputs[0], hidden) / checked_size(heads, {"", "", "heads"});
  if (heads > kMostHeads) refuse({"", "", "heads"}, "is above " + std::to_string(kMostHeads));
  if (in * heads != inputs[0].shape.back()) refuse(hidden, "does not divide among the heads");
  const int64_t panels = heads * tiles_for(checked_size(out, {"", "", "features"}));
  return {hidden_states(inputs[0]),
          token_count(inputs[0]),
          heads,
          in,
          out,
          matrix(inputs.subspan(1), 0, panels, tiles_for(in), group_size, "", "")};
}

ExpertsOperands experts_operands(std::span<const Tensor> inputs, int64_t width, int64_t group_size,
                                 std::span<const Activation, 3> activations) {
  const Name hidden_name{"", "", "hidden"}, experts_name{"", "", "experts"};
  const Tensor &input = inputs[0], &chosen = inputs[1];
  ExpertsOperands result{};
  const int64_t hidden = result.hidden = last_axis(input, hidden_name);
  result.width = checked_size(width, {"", "", "width"});
  result.top_k = last_axis(chosen, experts_name);
  result.experts = axis(inputs[3], 0, {"gate_", "", "weight"});
  result.tokens = token_count(input);
  if (!std::ranges::equal(input.shape.first(input.shape.size() - 1),
                          chosen.shape.first(chosen.shape.size() - 1))) {
    refuse(experts_name,
           "has the shape " + describe(chosen.shape) + ", but hidden has " + describe(input.shape));
  }
  if (result.top_k > result.experts) refuse(experts_name, "picks more experts than there are");
  result.input = hidden_states(input);
  result.chosen = checked_numbers(chosen, result.tokens * result.top_k, result.experts, "an expert",
                                  experts_name);
  result.routing = data<float>(inputs[2], ElementType::kFloat, chosen.shape, {"", "", "routing"});
  const auto part = [&](size_t i, int64_t out, int64_t in, bool pool_first, const char* name) {
    return projection(inputs.subspan(3 + i * kProjectionInputs, kProjectionInputs), result.experts,
                      out, in, pool_first, group_size, activations[i], name);
  };
  const bool along_hidden = hidden >= width;
  result.gate = part(0, width, hidden, along_hidden, "gate_");
  result.up = part(1, width, hidden, along_hidden, "up_");
  result.down = part(2, hidden, width, !along_hidden, "down_");
  if (const Tensor& biases = inputs.back()) {
    const Shape shape{result.experts, 2, tiles_for(width) * kTile};
    result.biases = data<float>(biases, ElementType::kFloat, shape, {"", "", "biases"});
  }
  if (result.up.own.type != result.gate.own.type || result.down.own.type != result.gate.own.type) {
    refuse({"", "", "the node"}, "mixes weights of different types");
  }
  return result;
}

}  // namespace mobe
