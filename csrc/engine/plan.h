// Where a network's maps live. Layers that follow each other over large maps form a chain, whose inner maps are only
// rings of a few lines, so that a whole block stays in the second cache. The other maps take turns in a few slots.
#pragma once

#include "engine/maps.h"

namespace fsl {
namespace {

constexpr Index kLargeMap = 64 * 1024;  // floats an image
constexpr Index kBandPixels = 96;       // enough for a product to pay for reading its weights

struct Place {
  Index floats() const { return height * width * pitch_for(channels); }

  Index height, width, channels;
  Index readers = 0, last_reader = 0;  // a layer goes by the number of its map
  Index output = Layer::kNone;         // among the caller's
  bool in_ring = false;
  Index slot = Layer::kNone;
};

inline bool works_by_lines(const Layer& layer) { return layer.kind != Layer::kWinograd && layer.kind != Layer::kMean; }

class Plan {
 public:
  // Every number of a map has been checked.
  Plan(In<4> images, List<Layer> layers, View<const Index, 1> wanted)
      : places(layers.count + 1), layers_(layers), slot_floats_(layers.count), slot_free_after_(layers.count) {
    places[0] = {images.shape[1], images.shape[2], images.shape[3]};
    for (Index map = 1; map < places.size(); ++map)
      places[map] = {maker(map).height, maker(map).width, maker(map).channels};
    for (Index i = 0; i < wanted.shape[0]; ++i) places[*wanted.at(i)].output = i;
    for (Index map = places.size() - 1; map > 0; --map)
      if (is_needed(map))
        for_operands(map, [&](Place& read) { ++read.readers, read.last_reader = max(read.last_reader, map); });
    for (Index map = 1; map + 1 < places.size(); ++map) {
      Place& place = places[map];
      place.in_ring = place.output == Layer::kNone && place.readers == 1 && place.last_reader == map + 1 &&
                      maker(map + 1).input == map && works_by_lines(maker(map)) && works_by_lines(maker(map + 1)) &&
                      place.floats() > kLargeMap;
    }
    for (Index map = 1; map < places.size(); ++map)
      if (is_needed(map) && !places[map].in_ring && places[map].output == Layer::kNone) choose_slot(map);
  }

  const Layer& maker(Index map) const { return layers_.items[map - 1]; }
  bool is_needed(Index map) const { return places[map].readers || places[map].output != Layer::kNone; }

  // The first map of the chain that ends in this one.
  Index chain_start(Index map) const {
    while (places[map - 1].in_ring) --map;
    return map;
  }

  // For one image. Past the last slot, it is the size of them all.
  Index slot_start(Index slot) const {
    Index start = 0;
    for (Index before = 0; before < slot; ++before) start += slot_floats_[before];
    return start;
  }

  Buffer<Place> places;
  Index slots = 0;

 private:
  template <class Visit>
  void for_operands(Index map, Visit visit) const {
    const Index operands[] = {maker(map).input, maker(map).gate, maker(map).skip};
    for (const Index operand : operands)
      if (operand != Layer::kNone) visit(places[operand]);
  }

  Index chain_end(Index map) const {
    while (places[map].in_ring) ++map;
    return map;
  }

  // A sum may take the place of its skip, if nothing else in its chain reads that.
  bool may_overwrite_skip(Index map) const {
    if (maker(map).skip == Layer::kNone) return false;
    const Place& skip = places[maker(map).skip];
    Index reads = 0;
    for (Index link = chain_start(map); link <= map; ++link)
      for_operands(link, [&](Place& read) { reads += &read == &skip; });
    return skip.slot != Layer::kNone && skip.last_reader == map && reads == 1;
  }

  // Of the free slots, the one that was read last is the likeliest to be in a cache.
  void choose_slot(Index map) {
    Index& slot = places[map].slot;
    if (may_overwrite_skip(map)) {
      slot = places[maker(map).skip].slot;
    } else {
      for (Index other = 0; other < slots; ++other)
        if (slot_free_after_[other] < chain_start(map) &&
            (slot == Layer::kNone || slot_free_after_[other] > slot_free_after_[slot]))
          slot = other;
      if (slot == Layer::kNone) slot = slots++;
    }
    slot_floats_[slot] = max(slot_floats_[slot], places[map].floats());
    slot_free_after_[slot] = chain_end(places[map].last_reader);
  }

  List<Layer> layers_;
  Buffer<Index> slot_floats_, slot_free_after_;
};

}  // namespace
}  // namespace fsl
