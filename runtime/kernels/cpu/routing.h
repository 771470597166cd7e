// A chunk's tokens sorted by expert, and its experts sorted by the pool blocks that they use.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "../operands.h"

namespace mobe::cpu {

// The items 0 to count - 1, sorted by their keys and otherwise in order.
struct Groups {
  template <class KeyOf>
  Groups(int64_t count, int64_t keys, KeyOf key_of) : starts(keys + 1), items(count) {
    for (int64_t item = 0; item < count; ++item) ++starts[key_of(item)];
    for (int64_t key = 0; key < keys; ++key) {
      if (starts[key]) used.push_back(int32_t(key));
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int64_t item = count; item-- > 0;) items[--starts[key_of(item)]] = item;
  }

  std::span<const int64_t> of(int64_t key) const {
    return std::span(items).subspan(starts[key], starts[key + 1] - starts[key]);
  }

  std::vector<int64_t> starts, items;
  std::vector<int32_t> used;  // the keys that have items
};

// A slot is one token at one of its experts. Each expert's slots are consecutive.
class Routing {
 public:
  Routing(const int64_t* chosen, const float* routing, int64_t tokens, int64_t top_k,
          int64_t experts)
      : groups_(tokens * top_k, experts, [&](int64_t i) { return chosen[i]; }) {
    slot_tokens.reserve(groups_.items.size());
    slot_weights.reserve(groups_.items.size());
    for (int64_t item : groups_.items) {
      slot_tokens.push_back(int32_t(item / top_k));
      slot_weights.push_back(routing[item]);
    }
  }

  const std::vector<int32_t>& experts() const { return groups_.used; }
  int64_t slots() const { return int64_t(slot_tokens.size()); }
  int64_t begin(int64_t expert) const { return groups_.starts[expert]; }
  int64_t end(int64_t expert) const { return groups_.starts[expert + 1]; }

  // Item i stands for block i % rank_blocks of experts()[i / rank_blocks].
  Groups users_of_pool(const Projection& projection) const {
    const int64_t rank = projection.rank_blocks;
    return Groups(int64_t(experts().size()) * rank, projection.pool_blocks(),
                  [&](int64_t i) { return projection.blocks_of(experts()[i / rank])[i % rank]; });
  }

  std::vector<int32_t> slot_tokens;
  std::vector<float> slot_weights;

 private:
  Groups groups_;
};

}  // namespace mobe::cpu
