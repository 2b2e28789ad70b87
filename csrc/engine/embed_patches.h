// A transformer's first layer. Most of a patch is its mean colour, which most filters ignore, and rounded filters would
// not: on X-rays and drawings that was the network's largest error. So the colour is projected apart, in float32.
#pragma once

#include "engine/linear.h"

namespace fsl {
namespace {

void embed_patches(Pool pool, In<4> images, Index side, View<const Word, 3> weight, In<2> colours, Out<3> tokens) {
  require(images.shape[3] == 3, "images must have three channels");
  require(0 < side && side <= min(images.shape[1], images.shape[2]), "a patch must fit in the image");
  const Index along = images.shape[2] / side, patches = images.shape[1] / side * along, width = tokens.shape[2];
  const Depth depth(3 * side * side);
  require_shape("tokens", tokens, {images.shape[0], patches, width});
  require_shape("colours", colours, {3, width});
  require_packed("weight", weight, width, depth);
  for_row_runs(pool, images.shape[0] * patches, kLinearRows, [&](Range rows) {
    const Workspace room({Rounded::size(depth, rows.size()), kRowsAtOnce * depth.size, rows.size() * kPanel});
    const Rounded rounded{depth, rows.size(), room.words(0)};
    const Buffer<float*> outputs(rows.size());
    float* const sums = room.floats(2);
    rounded.fill([&](Index r, Index place) {
      float* const pixels = room.floats(1) + place * depth.size;
      const Index image = (rows.begin + r) / patches, patch = (rows.begin + r) % patches;
      float mean[3] = {}, *to = pixels;
      for (Index y = 0; y < side; ++y) {
        const float* from = images.at(image, patch / along * side + y, patch % along * side);
        for (Index x = 0; x < side; ++x, from += images.stride[2])
          for (int c = 0; c < 3; ++c) mean[c] += * to++ = from[c];
      }
      outputs[r] = tokens.at(image, patch);
      for (int c = 0; c < 3; ++c) add_scaled(outputs[r], mean[c] /= side * side, colours.at(c), width);
      for (Index i = 0; i < depth.size; i += 3)
        for (int c = 0; c < 3; ++c) pixels[i + c] -= mean[c];
      return pixels;
    });
    for (Index panel = 0; panel < weight.shape[0]; ++panel) {
      multiply(rounded, weight.at(panel), sums, kPanel);
      across_panel(rows.size(), panel, width, [&](Index r, Index j, auto lanes) FSL_INLINE_LAMBDA {
        float* to = outputs[r] + panel * kPanel + j;
        store(to, load(to, lanes) + load(sums + r * kPanel + j), lanes);
      });
    }
  });
}

}  // namespace
}  // namespace fsl
