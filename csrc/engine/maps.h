// A convolutional network's maps, and a layer with the maps that it works on.
#pragma once

#include "engine/functions.h"

namespace fsl {
namespace {

constexpr Index kLargestWindow = 64;

// The rows of all the images are numbered on, as lines. A map may hold only its latest lines, in a ring.
struct Map {
  float* line(Index number) const { return data + number % lines * width * pitch; }
  template <class T>
  View<T, 4> view() const {
    return {data, {lines / height, height, width, channels}, {height * width * pitch, width * pitch, pitch, 1}};
  }

  float* data;  // null for a map that is absent
  Index height, width, channels;
  Index pitch;  // from one pixel to the next
  Index lines;
};

// Whole cache lines, and not a multiple of 1 KiB, at which pixels would compete for a few sets of the cache.
inline Index pitch_for(Index channels) {
  const Index pitch = round_up(channels, kCacheLineFloats);
  return pitch % 256 ? pitch : pitch + kCacheLineFloats;
}

struct Step {
  // The first line of the input that the output's `line` reads, and one past the last.
  Range lines_under(Index line) const {
    const Index first = line / y.height * x.height, top = line % y.height * layer.stride - layer.padding;
    const auto inside = [&](Index row) { return first + min(x.height, max<Index>(0, row)); };
    return Range::of(inside(top), inside(top + layer.size));
  }

  const Layer& layer;
  Map x, gate, skip, y;
};

// Walks over the pixels of some lines, without a division for each.
struct Cursor {
  Cursor(const Map& map, Index pixel) : line(pixel / map.width), column(pixel % map.width), width_(map.width) {}
  bool advance() {  // whether that began a line
    if (++column < width_) return false;
    column = 0, ++line;
    return true;
  }

  Index line, column;

 private:
  Index width_;
};

}  // namespace
}  // namespace fsl
