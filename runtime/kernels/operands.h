// The operators' inputs, checked so that no shape or index can lead a kernel out of bounds.
// docs/formats.md defines them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace mobe {

constexpr int kTile = 32;
constexpr int kPlaneBytes = kTile * kTile / 8;  // a tile has one for each bit of its weights

constexpr int64_t tiles_for(int64_t size) { return (size + kTile - 1) / kTile; }

// ONNX's own numbers.
enum class ElementType {
  kAny = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt32 = 6,
  kInt64 = 7,
  kHalf = 10,
  kBfloat = 16,
};

struct Tensor {
  ElementType type = ElementType::kAny;  // kAny: the input is absent
  std::span<const int64_t> shape;
  const void* data = nullptr;
  bool on_host = true;  // values on a GPU cannot be checked here, so its kernels clamp them

  explicit operator bool() const { return type != ElementType::kAny; }
};

// A panel is 32 rows of a matrix: one tile for each block of 32 columns.
struct Matrix {
  ElementType type = ElementType::kAny;
  const std::byte* tiles = nullptr;
  const uint16_t* scales = nullptr;  // fp16; null for floating-point weights
  int64_t panels = 0;                // of one expert
  int64_t blocks = 0;
  int64_t groups = 0;
  int group_shift = 0;  // a block's scales are those of group `block >> group_shift`
  int bits = 0;
  const uint8_t* level_table = nullptr;  // the 8-bit weight that each narrower code stands for
  uint8_t levels[64] = {};               // a copy, on the host, that whole vectors can be read from

  bool quantised() const { return type == ElementType::kUint8; }
  int64_t element_bytes() const { return quantised() ? 1 : type == ElementType::kFloat ? 4 : 2; }
  int64_t tile_bytes() const { return bits * kPlaneBytes; }
};

enum class Activation { kAbsent, kNone, kSilu, kTanh };

struct Projection {
  Matrix own;  // the experts' whole matrices, or their coefficients
  Matrix pool;
  const int32_t* index = nullptr;  // [experts, rank_blocks], in the select form
  const float* mixing = nullptr;   // [experts, bases], in the mix form
  int64_t rank_blocks = 0, bases = 0;
  Activation activation = Activation::kAbsent;
  bool pool_first = false;

  bool factored() const { return index || mixing; }
  bool mixes_first() const { return mixing && pool_first; }
  bool mixes_last() const { return mixing && !pool_first; }
  int64_t pool_blocks() const { return pool_first ? pool.panels : pool.blocks; }
  const int32_t* blocks_of(int64_t expert) const { return index + expert * rank_blocks; }
};

// In fp32. A GPU also takes fp16 and bf16, and answers in that type.
struct Hidden {
  const void* data;
  ElementType type;
};

struct LookupOperands {
  const int64_t* ids;
  int64_t count, rows, columns;
  Matrix matrix;
};

struct LinearOperands {
  Hidden input;  // [tokens, heads, in]
  int64_t tokens, heads, in, out;
  Matrix matrix;
};

// gpt-oss's activation: (up + 1) · gate · sigmoid(slope · gate), with both kept within the limit.
struct Clamping {
  float slope, limit;
};

struct ExpertsOperands {
  Hidden input;           // [tokens, hidden]
  const int64_t* chosen;  // [tokens, top_k]
  const float* routing;   // [tokens, top_k]
  int64_t tokens, hidden, width, experts, top_k;
  Projection gate, up, down;
  const float* biases;  // [experts, 2, width in whole tiles]: gate's and up's; or null
};

constexpr int64_t kLargestHead = 576;

struct CacheOperands {
  const float* added;  // [rows, length, cached_heads, head_size]
  const void* past;    // [rows, cached_heads, past_capacity, head_size]
};

struct AttentionOperands {
  const float* query;          // [rows, length, heads, head_size]
  CacheOperands keys, values;  // with no values, the start of each key serves
  const float* sinks;          // [heads]: a score that takes its share and has no value; or null
  const int32_t* last;         // [rows]: the position of each row's last new token
  const float* bias;           // [rows, total_length]
  int64_t rows, length, total_length, heads, cached_heads, head_size, value_size, window;
  int64_t past_capacity, capacity;
  ElementType cache_type;  // fp32 or fp16

  // A first prompt starts at 0, even if padding follows it.
  int64_t past_length(int64_t row) const {
    return length == total_length ? 0 : int64_t{last[row]} + 1 - length;
  }
};

constexpr size_t kAttentionInputs = 8;
constexpr size_t kMatrixInputs = 3;
constexpr size_t kLinearInputs = 1 + kMatrixInputs;
constexpr size_t kLookupInputs = 1 + kMatrixInputs;
constexpr size_t kProjectionInputs = 2 * kMatrixInputs + 1;
constexpr size_t kExpertsInputs = 3 + 3 * kProjectionInputs + 1;

// These throw std::invalid_argument, naming the input at fault.
// A `value_size` above 0 makes the attention latent.
AttentionOperands attention_operands(std::span<const Tensor> inputs, int64_t heads, int64_t window,
                                     int64_t value_size);
LookupOperands lookup_operands(std::span<const Tensor> inputs, int64_t rows, int64_t columns,
                               int64_t group_size);
LinearOperands linear_operands(std::span<const Tensor> inputs, int64_t heads, int64_t out,
                               int64_t group_size);
// `activations` are those of gate's, up's and down's bases.
ExpertsOperands experts_operands(std::span<const Tensor> inputs, int64_t width, int64_t group_size,
                                 std::span<const Activation, 3> activations);

}  // namespace mobe
