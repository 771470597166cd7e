// MoBEExperts. A factored projection is two products in turn, and no expert is ever rebuilt.
// Every task makes whole blocks of the next product's input, and sums run in a fixed order, so
// the result does not depend on the number of threads.
#include <optional>
#include <utility>

#include "mixing.h"
#include "products.h"
#include "routing.h"

namespace mobe::cpu {
namespace {

constexpr int64_t kFewSlots = 128;  // whose activations all stay in the cache

// Activations with a row for each token (`rows` maps slots to them), or for each slot.
struct Input {
  const Activations* activations;
  const int32_t* rows = nullptr;
  bool whole_pool = false;  // a row has all of the pool's blocks, not just one expert's
  const MixedProducts* mixed = nullptr;  // the projection's output, where mixed bases come last
};

// What an `Input` points to, if that is new.
struct Storage {
  std::optional<Activations> activations;
  std::optional<MixedProducts> mixed;
};

// Of a factored projection's first product.
Panel first_panel(const Projection& projection, int64_t expert, int64_t block) {
  if (!projection.pool_first) return panel_of(projection.own, expert, block);
  const int32_t* blocks = projection.blocks_of(expert);
  Panel panel = panel_of(projection.pool, 0, blocks[block]);
  if (block + 1 < projection.rank_blocks) {
    panel.next = panel_of(projection.pool, 0, blocks[block + 1]).tiles;
  }
  return panel;
}

// Of the product that gives the projection's output.
Panel last_panel(const Projection& projection, const Input& input, int64_t expert,
                 int64_t position) {
  if (input.mixed) return {};
  if (projection.factored() && !projection.pool_first) {
    Panel panel = panel_of(projection.pool, 0, position);
    panel.steps = projection.rank_blocks;
    panel.tile_order = projection.blocks_of(expert);
    panel.next = nullptr;
    return panel;
  }
  Panel panel = panel_of(projection.own, expert, position);
  if (input.whole_pool) panel.input_order = projection.blocks_of(expert);
  return panel;
}

class Chunk {
 public:
  Chunk(const ExpertsOperands& operands, const Clamping* clamping, int64_t first, int64_t tokens,
        const Settings& settings, const Threads& threads)
      : operands_(operands),
        clamping_(clamping),
        settings_(settings),
        threads_(threads),
        arithmetic_(arithmetic_for(operands.gate.own, settings)),
        tokens_(tokens),
        routing_(operands.chosen + first * operands.top_k,
                 operands.routing + first * operands.top_k, tokens, operands.top_k,
                 operands.experts),
        values_(static_cast<const float*>(operands.input.data) + first * operands.hidden),
        input_(arithmetic_, values_, tokens, operands.hidden, threads) {}

  void run(float* output) const {
    const Activations neurons = gate_and_up();
    const Projection& down = operands_.down;
    if (shares_pool(down)) return down_through_shared_pool(neurons, output);
    Storage inner;
    const Input input = first_product(down, {&neurons}, inner);
    if (input.mixed) return sum_slots(*input.mixed, output);
    threads_.for_each(tiles_for(operands_.hidden), [&](int64_t position) {
      Values<kChunk> sums;
      sum_experts(input, int64_t(routing_.experts().size()), sums, [&](int64_t i) {
        const int64_t expert = routing_.experts()[i];
        return std::pair(expert, last_panel(down, input, expert, position));
      });
      write_columns(sums.data, tokens_, position, operands_.hidden, output);
    });
  }

 private:
  // Only a pool that meets the hidden states does the same work for all of a token's experts.
  bool shares_pool(const Projection& projection) const {
    if (!projection.index || operands_.hidden < operands_.width) return false;
    if (settings_.pool_way != PoolWay::kAutomatic) return settings_.pool_way == PoolWay::kShared;
    return projection.pool_blocks() <= operands_.top_k * projection.rank_blocks;
  }

  // Calls task(expert, position) for every routed expert.
  template <class Task>
  void for_each_expert(int64_t positions, Task task) const {
    threads_.for_each(int64_t(routing_.experts().size()) * positions,
                      [&](int64_t i) { task(routing_.experts()[i / positions], i % positions); });
  }

  const Arithmetic& arithmetic_before(bool mixed_bases) const {
    return mixed_bases ? settings_.instructions->fp32 : arithmetic_;
  }

  // The input of the projection's last product.
  Input first_product(const Projection& projection, const Input& input, Storage& storage) const {
    if (!projection.factored()) return input;
    if (shares_pool(projection)) {
      storage.activations.emplace(through_shared_pool(projection));
      return {&*storage.activations, routing_.slot_tokens.data(), true};
    }
    Activations& result = storage.activations.emplace(arithmetic_before(projection.mixes_last()),
                                                      routing_.slots(), projection.rank_blocks);
    if (projection.mixes_first()) {
      const MixedProducts products(projection, *input.activations, input.rows, routing_, settings_,
                                   threads_);
      threads_.for_each(products.panels(), [&](int64_t block) {
        result.store(products.at(block, 0), 0, routing_.slots(), block);
      });
      return {&result};
    }
    for_each_expert(projection.rank_blocks, [&](int64_t expert, int64_t block) {
      const Panel panel = first_panel(projection, expert, block);
      Values<kBatch> products;
      in_batches(routing_.begin(expert), routing_.end(expert), [&](int64_t first, int count) {
        input.activations->multiply(panel, input.rows, first, count, products.data);
        result.store(products.data, first, count, block);
      });
    });
    if (!projection.mixes_last()) return {&result};
    storage.mixed.emplace(projection, result, nullptr, routing_, settings_, threads_);
    return {&result, nullptr, false, &*storage.mixed};
  }

  // Each token times those of the pool's blocks that any of its experts uses.
  Activations through_shared_pool(const Projection& projection) const {
    Activations result(arithmetic_, tokens_, projection.pool_blocks());
    const Groups users = routing_.users_of_pool(projection);
    threads_.for_each(int64_t(users.used.size()), [&](int64_t i) {
      const int64_t block = users.used[i];
      bool needed[kChunk];
      std::fill_n(needed, tokens_, false);
      for (int64_t user : users.of(block)) {
        const int64_t expert = routing_.experts()[user / projection.rank_blocks];
        for (int64_t slot = routing_.begin(expert); slot < routing_.end(expert); ++slot) {
          needed[routing_.slot_tokens[slot]] = true;
        }
      }
      int32_t tokens[kChunk], total = 0;
      for (int32_t token = 0; token < tokens_; ++token) {
        tokens[total] = token;
        total += needed[token];
      }
      Panel panel = panel_of(projection.pool, 0, block);
      if (i + 1 < int64_t(users.used.size())) {
        panel.next = panel_of(projection.pool, 0, users.used[i + 1]).tiles;
      }
      Values<kBatch> products;
      in_batches(0, total, [&](int64_t first, int count) {
        input_.multiply(panel, tokens, first, count, products.data);
        for (int row = 0; row < count; ++row) {
          result.store(products.data + row * kTile, tokens[first + row], 1, block);
        }
      });
    });
    return result;
  }

  Activations gate_and_up() const {
    std::optional<Activations> floats;
    const auto hidden = [&](const Projection& projection) -> Input {
      if (projection.mixes_first() && !floats) {
        floats.emplace(arithmetic_before(true), values_, tokens_, operands_.hidden, threads_);
      }
      return {projection.mixes_first() ? &*floats : &input_, routing_.slot_tokens.data()};
    };
    Storage gate_storage, up_storage;
    const Input gate = first_product(operands_.gate, hidden(operands_.gate), gate_storage);
    const Input up = first_product(operands_.up, hidden(operands_.up), up_storage);
    const int64_t blocks = tiles_for(operands_.width);
    Activations result(arithmetic_before(operands_.down.mixes_first()), routing_.slots(), blocks);
    const auto neurons = [&](int64_t expert, int64_t block) {
      Panel gate_panel = last_panel(operands_.gate, gate, expert, block);
      Panel up_panel = last_panel(operands_.up, up, expert, block);
      up_panel.next = std::exchange(gate_panel.next, up_panel.tiles);
      Values<kBatch> gates, ups;
      in_batches(routing_.begin(expert), routing_.end(expert), [&](int64_t first, int count) {
        const auto finish = [&](const Input& input, const Panel& panel, float* products) {
          if (input.mixed) {
            std::copy_n(input.mixed->at(block, first), count * kTile, products);
          } else {
            input.activations->multiply(panel, input.rows, first, count, products);
          }
        };
        finish(gate, gate_panel, gates.data);
        finish(up, up_panel, ups.data);
        if (operands_.biases) {
          const float* bias = operands_.biases + (2 * expert * blocks + block) * kTile;
          settings_.instructions->add_bias(gates.data, bias, count);
          settings_.instructions->add_bias(ups.data, bias + blocks * kTile, count);
        }
        settings_.instructions->activate(gates.data, ups.data, count, clamping_);
        result.store(gates.data, first, count, block);
      });
    };
    const auto gathers = [](const Projection& each) { return each.index && !each.pool_first; };
    if (routing_.slots() <= kFewSlots && (gathers(operands_.gate) || gathers(operands_.up))) {
      // Experts gather from the same rows of a pool, which the cache holds if they take turns.
      threads_.for_each(blocks, [&](int64_t block) {
        for (int64_t expert : routing_.experts()) neurons(expert, block);
      });
    } else {
      for_each_expert(blocks, neurons);
    }
    return result;
  }

  // For each token, the weighted sum of its products with the (expert, panel) pairs of `term`.
  template <class Term>
  void sum_experts(const Input& input, int64_t terms, Values<kChunk>& sums, Term term) const {
    std::fill_n(sums.data, tokens_ * kTile, 0.0f);
    Values<kBatch> products;
    for (int64_t i = 0; i < terms; ++i) {
      auto [expert, panel] = term(i);
      if (i + 1 < terms && !panel.tile_order) panel.next = term(i + 1).second.tiles;
      const Panel& weights = panel;  // clang 15 cannot capture a structured binding
      in_batches(routing_.begin(expert), routing_.end(expert), [&](int64_t first, int count) {
        input.activations->multiply(weights, input.rows, first, count, products.data);
        settings_.instructions->accumulate(products.data, &routing_.slot_tokens[first],
                                           &routing_.slot_weights[first], count, sums.data);
      });
    }
  }

  void sum_slots(const MixedProducts& products, float* output) const {
    threads_.for_each(products.panels(), [&](int64_t position) {
      Values<kChunk> sums;
      std::fill_n(sums.data, tokens_ * kTile, 0.0f);
      in_batches(0, routing_.slots(), [&](int64_t first, int count) {
        settings_.instructions->accumulate(products.at(position, first),
                                           &routing_.slot_tokens[first],
                                           &routing_.slot_weights[first], count, sums.data);
      });
      write_columns(sums.data, tokens_, position, operands_.hidden, output);
    });
  }

  // Sums a token's experts on the pool's rows first, so that the pool is multiplied once.
  void down_through_shared_pool(const Activations& neurons, float* output) const {
    const Projection& down = operands_.down;
    const Groups users = routing_.users_of_pool(down);
    const int64_t used = int64_t(users.used.size());
    Activations summed(arithmetic_, tokens_, used);
    threads_.for_each(used, [&](int64_t block) {
      const auto terms = users.of(users.used[block]);
      Values<kChunk> sums;
      sum_experts({&neurons}, int64_t(terms.size()), sums, [&](int64_t i) {
        const int64_t expert = routing_.experts()[terms[i] / down.rank_blocks];
        return std::pair(expert, first_panel(down, expert, terms[i] % down.rank_blocks));
      });
      summed.store(sums.data, 0, tokens_, block);
    });
    const auto panel_at = [&](int64_t position) {
      Panel panel = panel_of(down.pool, 0, position);
      panel.steps = used;
      panel.tile_order = users.used.data();
      return panel;
    };
    multiply_dense(summed, tokens_, operands_.hidden, panel_at, output, threads_);
  }

  const ExpertsOperands& operands_;
  const Clamping* clamping_;
  const Settings& settings_;
  const Threads& threads_;
  const Arithmetic& arithmetic_;
  const int64_t tokens_;
  const Routing routing_;
  const float* values_;
  const Activations input_;
};

}  // namespace

void experts(const ExpertsOperands& operands, const Clamping* clamping, float* output,
             const Settings& settings, const Threads& threads) {
  for (int64_t first = 0; first < operands.tokens; first += kChunk) {
    const int64_t tokens = std::min<int64_t>(kChunk, operands.tokens - first);
    Chunk(operands, clamping, first, tokens, settings, threads)
        .run(output + first * operands.hidden);
  }
}

}  // namespace mobe::cpu
