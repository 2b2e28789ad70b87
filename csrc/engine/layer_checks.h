// Whether a network's layers fit each other. One that passes stays within its memory.
#pragma once

#include "engine/channelwise.h"
#include "engine/convolution.h"
#include "engine/points.h"

namespace fsl {
namespace {

struct Sides {
  bool operator==(const Sides&) const = default;
  Index height, width, channels;
};

inline Sides sides_of(const Layer& layer) { return {layer.height, layer.width, layer.channels}; }

inline void require_convolution(const Layer& layer, Sides x) {
  require(x.channels % layer.groups == 0 && layer.channels % layer.groups == 0, "the groups must be equal");
  const Index depth = window_depth(layer, x.channels), each = layer.channels / layer.groups;
  if (layer.kind == Layer::kExact) {
    require_shape("weight", layer.weight, {layer.groups * ceil_div(each, kExactPanel), depth, kExactPanel});
    require(layer.weight.stride[1] == kExactPanel, "a weight must be contiguous");
  } else if (layer.kind == Layer::kRounded) {
    require_packed("packed", layer.packed, layer.groups * round_up(each, kPanel), Depth(depth));
    require_shape("origin", layer.origin, {layer.groups * depth});
  } else {
    require(layer.size == 3 && layer.stride == 1 && layer.padding == 1 && layer.groups == 1 &&
                layer.gate == Layer::kNone && x.height == layer.height && x.width == layer.width,
            "Winograd's method takes a plain 3x3 convolution");
    require_points(layer.packed, layer.channels, layer.tile, Depth(x.channels));
    require_shape("origin", layer.origin, {x.channels});
  }
}

inline void require_channelwise(const Layer& layer, Sides x) {
  require(x.channels == layer.channels, "such a layer keeps the channels");
  require(layer.stride <= 2, "such a layer's stride is 1 or 2");
  if (layer.kind == Layer::kDepthwise || layer.kind == Layer::kNorm)
    require_shape("weight", layer.weight, {layer.size, layer.size, layer.channels});
  if (layer.kind != Layer::kMean && layer.kind != Layer::kNorm) return;
  require(sides_of(layer) == (layer.kind == Layer::kMean ? Sides{1, 1, x.channels} : x), "a map has the wrong shape");
  require(layer.size == 1 && layer.stride == 1 && !layer.padding && layer.gate == Layer::kNone &&
              layer.skip == Layer::kNone,
          "a mean or a norm stands alone");
}

inline void require_layers(In<4> images, List<Layer> layers) {
  const auto sides = [&](Index map) {
    return map ? sides_of(layers.items[map - 1]) : Sides{images.shape[1], images.shape[2], images.shape[3]};
  };
  require(images.shape[1] && images.shape[2] && images.shape[3], "an image is empty");
  for (Index place = 0; place < layers.count; ++place) {
    const Layer& layer = layers.items[place];
    const auto within = [](Index low, Index value, Index high) { return low <= value && value <= high; };
    require(within(0, layer.input, place) && within(Layer::kNone, layer.gate, place) &&
                within(Layer::kNone, layer.skip, place),
            "a layer must read earlier maps");
    const Sides x = sides(layer.input);
    require(within(1, layer.size, kLargestWindow) && within(1, layer.stride, kLargestWindow) &&
                within(0, layer.padding, layer.size - 1) && within(1, layer.groups, x.channels) &&
                within(0, layer.tile, 4),
            "a layer's window is out of range");
    const auto reaches = [&](Index side, Index input) {
      return within(1, side, ceil_div(input + layer.padding, layer.stride));
    };
    require(reaches(layer.height, x.height) && reaches(layer.width, x.width), "a window lies outside its map");
    require(layer.channels > 0, "a layer needs an output");
    require_shape("bias", layer.bias, {layer.channels});
    require(layer.gate == Layer::kNone || sides(layer.gate) == Sides{1, 1, x.channels}, "a gate has the wrong shape");
    require(layer.skip == Layer::kNone || sides(layer.skip) == sides_of(layer), "a skip has the wrong shape");
    require_below("a kind", &layer.kind, 1, Layer::kNorm + 1);
    static_cast<void>(Nonlinearity(layer));
    layer.kind <= Layer::kWinograd ? require_convolution(layer, x) : require_channelwise(layer, x);
  }
}

}  // namespace
}  // namespace fsl
