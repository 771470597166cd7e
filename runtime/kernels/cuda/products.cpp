// Queues the kernels of products.py: MoBEExperts, MoBELinear and MoBELookup.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "driver.h"

namespace mobe::cuda {
namespace {

constexpr int64_t kChunk = 4096;      // tokens at a time: bounds the scratch memory
constexpr int64_t kMostUnsorted = 2;  // tokens; so few seldom share an expert

constexpr int kGroupShift = 3;

// As products.py and routing.py number them.
enum Role { kOwn, kPoolFirst, kPoolLast };
enum Sorting { kByTurns, kOneByOne, kByExpert };

std::string encoding(const Matrix& matrix) {
  if (!is_aligned(matrix.tiles) || !is_aligned(matrix.scales) ||
      reinterpret_cast<uintptr_t>(matrix.level_table) % 4) {
    throw std::invalid_argument("a weight is misaligned");
  }
  if (matrix.quantised() && matrix.group_shift != kGroupShift) {
    throw std::invalid_argument("on CUDA group_size must be 256");
  }
  if (matrix.quantised()) return "int" + std::to_string(matrix.bits);
  return matrix.type == ElementType::kHalf ? "fp16" : matrix.bits == 16 ? "bf16" : "fp32";
}

// Of the activations between kernels. fp16 could overflow, so its weights multiply in TF32.
ElementType staged_type(const Matrix& matrix) {
  const bool is_wide = matrix.type == ElementType::kHalf || matrix.type == ElementType::kFloat;
  return is_wide ? ElementType::kFloat : ElementType::kBfloat;
}

int64_t bytes_of(ElementType type) { return type == ElementType::kFloat ? 4 : 2; }

// Rows of activations.
struct Rows {
  void* data;
  ElementType type;
  int64_t size;
  int64_t repeats = 1;  // so many slots in a row read each

  Rows from(int64_t row) const {
    return {static_cast<std::byte*>(data) + row * size * bytes_of(type), type, size};
  }
};

Rows rows_of(const Hidden& hidden, int64_t size) {
  return {const_cast<void*>(hidden.data), hidden.type, size};
}

Rows new_rows(int64_t count, int64_t blocks, const Matrix& matrix, Queue& queue) {
  const ElementType type = staged_type(matrix);
  return {blocks ? queue.scratch(count * blocks * kTile * bytes_of(type)) : nullptr, type,
          blocks * kTile};
}

void stage(const Rows& input, int64_t count, bool rotate, const Rows& output, const Queue& queue) {
  const Image& kernel = image("stage");
  launch(kernel, {count, parts_of(output.size, kernel.columns)}, queue,
         {input.data, int(input.type), input.size, output.data, int(output.type), output.size,
          rotate});
}

int rows_for(int64_t each_expert) { return each_expert <= 8 ? 8 : each_expert <= 64 ? 32 : 128; }

// Which slots meet which expert. By turns, the experts are heads.
struct Plan {
  Sorting sorting;
  int rows;
  int64_t slots, experts, tiles;
  const int64_t* chosen = nullptr;
  void *owners = nullptr, *places = nullptr;
};

struct Gating {
  const void* gates = nullptr;
  const float* biases = nullptr;
  float slope = 1, limit = INFINITY, shift = 0;
};

struct Product {
  const Matrix& matrix;
  Role role = kOwn;
  const Projection* projection = nullptr;
  bool rotate = false;     // the output, for the next product
  bool is_beside = false;  // the launch before it, which is not itself beside another
  Gating gating = {};
};

void multiply(const Plan& plan, const Product& product, const Rows& input, const Rows& output,
              const Queue& queue) {
  const Matrix& matrix = product.matrix;
  const Gating& gating = product.gating;
  const Projection whole, &projection = product.role == kOwn ? whole : *product.projection;
  const char* kind = projection.mixing           ? "mix_"
                     : product.role == kPoolLast ? "gather_"
                                                 : "multiply_";
  const Image& kernel = image(kind + encoding(matrix) + "_" + std::to_string(plan.rows));
  const void* usage = projection.index;
  launch(kernel, {plan.tiles * parts_of(output.size, kernel.columns)}, queue,
         {input.data,
          input.size / kTile,
          input.repeats,
          output.data,
          int(output.type),
          output.size,
          plan.chosen,
          plan.owners,
          plan.places,
          int(plan.sorting),
          plan.slots,
          plan.experts,
          matrix.tiles,
          matrix.scales,
          matrix.level_table,
          matrix.panels,
          matrix.blocks,
          int(product.role),
          usage,
          projection.mixing,
          projection.rank_blocks,
          projection.bases,
          int(projection.activation),
          gating.biases,
          gating.biases != nullptr,
          gating.gates,
          gating.gates != nullptr,
          gating.slope,
          gating.limit,
          gating.shift,
          product.rotate,
          product.is_beside});
}

// Its scratch memory serves every chunk of tokens.
class Experts {
 public:
  Experts(const ExpertsOperands& operands, const Clamping* clamping, Queue& queue)
      : operands_(operands), clamping_(clamping), queue_(queue), weights_(operands.gate.own) {
    const int64_t tokens = std::min(kChunk, operands.tokens), slots = tokens * operands.top_k;
    const auto all = {&operands.gate, &operands.up, &operands.down};
    const bool mixes = std::ranges::any_of(all, [](auto* each) { return each->mixing; });
    plan_.sorting = tokens <= kMostUnsorted ? kOneByOne : kByExpert;
    plan_.rows = mixes ? 32 : rows_for(parts_of(slots * 5 / 4, operands.experts));
    plan_.experts = operands.experts;
    if (plan_.sorting == kByExpert) {
      counts_ = queue.scratch(4 * operands.experts);
      plan_.owners = queue.scratch(4 * (1 + tiles(slots)));
      plan_.places = queue.scratch(4 * plan_.rows * tiles(slots));
    }
    gate_input_ = new_input(tokens);
    up_input_ = reads_rotated(operands.up) == reads_rotated(operands.gate) ? gate_input_
                                                                           : new_input(tokens);
    inner_ = new_rows(slots, std::max(operands.gate.rank_blocks, operands.down.rank_blocks),
                      weights_, queue);
    up_inner_ = new_rows(slots, operands.up.rank_blocks, weights_, queue);
    gates_ = new_rows(slots, tiles_for(operands.width), weights_, queue);
    neurons_ = new_rows(slots, tiles_for(operands.width), weights_, queue);
    results_ = new_rows(slots, tiles_for(operands.hidden), weights_, queue);
  }

  void run(int64_t first, int64_t tokens, const Rows& output) {
    const ExpertsOperands& operands = operands_;
    sort(operands.chosen + first * operands.top_k, tokens * operands.top_k);
    const Rows input = rows_of(operands.input, operands.hidden).from(first);
    stage(input, tokens, reads_rotated(operands.gate), gate_input_, queue_);
    if (up_input_.data != gate_input_.data) {
      stage(input, tokens, reads_rotated(operands.up), up_input_, queue_);
    }
    const Rows gate_inner = first_product(operands.gate, gate_input_, inner_);
    const Rows up_inner =
        first_product(operands.up, up_input_, up_inner_, operands.gate.factored());
    multiply(plan_, last_product(operands.gate), gate_inner, gates_, queue_);
    Product up = last_product(operands.up);
    up.rotate = reads_rotated(operands.down);
    up.is_beside = true;
    up.gating = {gates_.data, operands.biases};
    if (clamping_)
      up.gating = {gates_.data, operands.biases, clamping_->slope, clamping_->limit, 1};
    multiply(plan_, up, up_inner, neurons_, queue_);

    const Rows down_inner = first_product(operands.down, neurons_, inner_);
    multiply(plan_, last_product(operands.down), down_inner, results_, queue_);
    const Image& combine = image("combine");
    launch(combine, {tokens, parts_of(output.size, combine.columns)}, queue_,
           {results_.data, int(results_.type), results_.size, plan_.chosen,
            operands.routing + first * operands.top_k, operands.top_k, operands.experts,
            output.from(first).data, int(output.type), output.size});
  }

 private:
  Rows new_input(int64_t tokens) {
    Rows rows = new_rows(tokens, tiles_for(operands_.hidden), weights_, queue_);
    rows.repeats = operands_.top_k;
    return rows;
  }

  // At most: each expert may leave one tile part empty.
  int64_t tiles(int64_t slots) const {
    return plan_.sorting == kOneByOne ? slots : slots / plan_.rows + std::min(slots, plan_.experts);
  }

  void sort(const int64_t* chosen, int64_t slots) {
    plan_.chosen = chosen;
    plan_.slots = slots;
    plan_.tiles = tiles(slots);
    if (plan_.sorting == kOneByOne) return;
    launch(image("count"), {plan_.experts}, queue_, {chosen, slots, counts_});
    launch(image("place"), {plan_.experts}, queue_,
           {chosen, slots, counts_, plan_.rows, plan_.owners, plan_.places});
  }

  // Mixed bases are turned back before their activation.
  bool reads_rotated(const Projection& projection) const {
    return weights_.quantised() && !projection.mixes_first();
  }

  static Product last_product(const Projection& projection) {
    const bool is_pool = projection.factored() && !projection.pool_first;
    return {is_pool ? projection.pool : projection.own, is_pool ? kPoolLast : kOwn, &projection};
  }

  // Gives what the last product reads. A whole matrix has only that one.
  Rows first_product(const Projection& projection, const Rows& input, const Rows& room,
                     bool is_beside = false) const {
    if (!projection.factored()) return input;
    const Rows inner{room.data, room.type, projection.rank_blocks * kTile};
    const Product first{projection.pool_first ? projection.pool : projection.own,
                        projection.pool_first ? kPoolFirst : kOwn, &projection,
                        weights_.quantised() && !projection.mixes_last(), is_beside};
    multiply(plan_, first, input, inner, queue_);
    return inner;
  }

  const ExpertsOperands& operands_;
  const Clamping* clamping_;
  Queue& queue_;
  const Matrix& weights_;  // all of a node's are of one type
  Plan plan_{};
  void* counts_ = nullptr;
  Rows gate_input_, up_input_, inner_, up_inner_, gates_, neurons_, results_;
};

}  // namespace

void experts(const ExpertsOperands& operands, const Clamping* clamping, void* output,
             Queue& queue) {
  if (!operands.tokens) return;
  Experts experts(operands, clamping, queue);
  for (int64_t first = 0; first < operands.tokens; first += kChunk) {
    experts.run(first, std::min(kChunk, operands.tokens - first),
                {output, operands.input.type, operands.hidden});
  }
}

void linear(const LinearOperands& operands, void* output, Queue& queue) {
  if (!operands.tokens) return;
  const int64_t slots = operands.tokens * operands.heads;
  Matrix matrix = operands.matrix;
  matrix.panels /= operands.heads;
  const Rows input = new_rows(slots, matrix.blocks, matrix, queue);
  stage(rows_of(operands.input, operands.in), slots, matrix.quantised(), input, queue);
  const int rows = rows_for(operands.tokens);
  const Plan plan{kByTurns, rows, slots, operands.heads,
                  operands.heads * parts_of(operands.tokens, rows)};
  const Rows wanted{output, operands.input.type, operands.out};
  if (wanted.size % kTile == 0 && is_aligned(output) &&
      (wanted.type == ElementType::kFloat || wanted.type == input.type)) {
    return multiply(plan, {matrix}, input, wanted, queue);
  }
  const int64_t padded = tiles_for(operands.out) * kTile;
  const Rows sums{queue.scratch(slots * padded * sizeof(float)), ElementType::kFloat, padded};
  multiply(plan, {matrix}, input, sums, queue);
  stage(sums, slots, false, wanted, queue);
}

void look_up(const LookupOperands& operands, float* output, Queue& queue) {
  if (!operands.count) return;
  const Matrix& matrix = operands.matrix;
  const Image& kernel = image("look_up_" + encoding(matrix));
  launch(kernel, {operands.count, parts_of(operands.columns, kernel.columns)}, queue,
         {operands.ids, operands.rows, output, operands.columns, matrix.tiles, matrix.scales,
          matrix.level_table, matrix.blocks});
}

}  // namespace mobe::cuda
