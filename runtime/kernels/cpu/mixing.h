// The mix form's product with its pool. Each expert's rows are made a tile at a time, in fp32, from
// tiles of the bases that are unpacked once for all the routed experts.
#pragma once

#include <numeric>

#include "products.h"
#include "routing.h"

namespace mobe::cpu {

class MixedProducts {
 public:
  // `input` is in fp32, with a row for each slot, or those that `rows` names.
  MixedProducts(const Projection& projection, const Activations& input, const int32_t* rows,
                const Routing& routing, const Settings& settings, const Threads& threads)
      : panels_(projection.pool_first ? projection.rank_blocks : projection.pool.panels),
        slots_(routing.slots()),
        sums_(panels_ * slots_ * kTile) {
    const InstructionSet& set = *settings.instructions;
    const Activations identity = identity_for(arithmetic_for(projection.pool, settings));
    const std::unique_ptr<Tile[]> unpacked(new Tile[panels_ * projection.bases]);
    const int64_t blocks = projection.pool_first ? projection.pool.blocks : projection.rank_blocks;
    int32_t in_order[kBatch];
    float ones[kBatch];
    std::iota(in_order, in_order + kBatch, 0);
    std::fill_n(ones, kBatch, 1.0f);
    threads.for_each(panels_, [&](int64_t position) {
      Tile *bases = &unpacked[position * projection.bases], mixed;
      Values<kBatch> products;
      for (int32_t block = 0; block < blocks; ++block) {
        unpack(projection, identity, position, block, bases);
        Panel panel{};
        panel.tiles = reinterpret_cast<const std::byte*>(mixed.data);
        panel.steps = 1;
        panel.input_order = &block;
        for (int64_t expert : routing.experts()) {
          set.mix(bases->data, projection.mixing + expert * projection.bases, projection.bases,
                  projection.activation, mixed.data);
          in_batches(routing.begin(expert), routing.end(expert), [&](int64_t first, int count) {
            input.multiply(panel, rows, first, count, products.data);
            set.accumulate(products.data, in_order, ones, count, &sums_[offset(position, first)]);
          });
        }
      }
    });
  }

  int64_t panels() const { return panels_; }
  // 32 values for each slot from this one on.
  const float* at(int64_t position, int64_t slot) const { return &sums_[offset(position, slot)]; }

 private:
  using Tile = Values<kTile>;

  int64_t offset(int64_t position, int64_t slot) const {
    return (position * slots_ + slot) * kTile;
  }

  static Activations identity_for(const Arithmetic& arithmetic) {
    Tile values{};
    for (int i = 0; i < kTile; ++i) values.data[i * kTile + i] = 1;
    Activations identity(arithmetic, kTile, 1);
    identity.store(values.data, 0, kTile, 0);
    return identity;
  }

  // A tile of any type times the identity is that tile in fp32, with its rotation undone.
  static void unpack(const Projection& projection, const Activations& identity, int64_t position,
                     int32_t block, Tile* bases) {
    for (int64_t basis = 0; basis < projection.bases; ++basis) {
      const int64_t first = basis * projection.rank_blocks;
      const int32_t tile = int32_t(projection.pool_first ? block : first + block), zero = 0;
      Panel panel =
          panel_of(projection.pool, 0, projection.pool_first ? first + position : position);
      panel.steps = 1;
      panel.tile_order = &tile;
      panel.input_order = &zero;
      panel.next = panel.tiles + (tile + 1) * projection.pool.tile_bytes();
      identity.multiply(panel, nullptr, 0, kTile, bases[basis].data);
    }
  }

  int64_t panels_, slots_;
  std::vector<float> sums_;  // [panels, slots, 32]
};

}  // namespace mobe::cpu
