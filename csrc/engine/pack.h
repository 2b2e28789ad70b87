// Weights, rounded and laid out once for all the products that they will be in.
#pragma once

#include "engine/product.h"

namespace fsl {
namespace {

void packed_shape(Pool, Index outputs, Index inputs, View<Index, 1> shape) {
  const Index sizes[] = {outputs, inputs};
  require(outputs >= 0, "a size is negative");
  require_size(sizes, 2);
  require_shape("shape", shape, {3});
  const Depth depth(inputs);
  *shape.at(0) = ceil_div(outputs, kPanel), *shape.at(1) = depth.blocks, *shape.at(2) = depth.block_words();
}

void pack(Pool pool, In<2> weight, In<1> factors, View<Word, 3> packed) {
  const Index outputs = weight.shape[0];
  const Depth depth(weight.shape[1]);
  require_shape("factors", factors, {outputs});
  require_packed("packed", __builtin_bit_cast(View<const Word, 3>, packed), outputs, depth);
  parallel_for(pool, packed.shape[0], [&](Index panel) {
    const Index first = panel * kPanel;
    const Rounded columns{depth, min(kPanel, outputs - first), Workspace({Rounded::size(depth, kPanel)}).words(0)};
    columns.fill([&](Index j, Index) { return weight.at(first + j); });
    for (Index j = 0; j < columns.rows; ++j) columns.scale(j, *factors.at(first + j));
    transpose_into(packed.at(panel), columns);
  });
}

}  // namespace
}  // namespace fsl
