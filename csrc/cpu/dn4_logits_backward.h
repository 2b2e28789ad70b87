// The gradient of DN4's scores, from the neighbours that the forward pass kept.
#pragma once

#include "cpu/dn4_logits.h"

namespace fsl {
namespace {

// Each pair of neighbours pulls on the other's unit vector. The pulls are summed in `gradient`, which must start as
// zeros, and then taken through the normalisation. A task owns some positions of all images, so images that repeat
// are never written by two threads, and sums keep their order at any thread count.
void dn4_logits_backward(Pool pool, In<3> grad, In<3> descriptors, View<const Index, 2> support,
                         View<const Index, 2> query, View<const std::int32_t, 5> neighbours, Out<3> gradient) {
  const Index count = grad.shape[0], queries = grad.shape[1], ways = grad.shape[2], items = support.shape[1];
  const Index rows = descriptors.shape[0], positions = descriptors.shape[1], channels = descriptors.shape[2];
  const Index k = neighbours.shape[4];
  require_shape("support", support, {count, items});
  require_shape("query", query, {count, queries});
  require_shape("neighbours", neighbours, {count, queries, positions, ways, k});
  require_shape("gradient", gradient, descriptors.shape);
  require_below("support rows", support, rows);
  require_below("query rows", query, rows);
  require(items * positions <= INT32_MAX, "an episode has too many support descriptors");

  const Buffer<bool> used(rows);
  for (Index e = 0; e < count; ++e) {
    for (Index i = 0; i < items; ++i) used[*support.at(e, i)] = true;
    for (Index q = 0; q < queries; ++q) used[*query.at(e, q)] = true;
  }
  const Buffer<float> scales(rows * positions);
  parallel_for(pool, rows, [&](Index row) {
    for (Index p = 0; used[row] && p < positions; ++p)
      scales[row * positions + p] = inverse_norm(descriptors.at(row, p), channels);
  });

  const Index pieces = min<Index>(pool.threads, positions);
  parallel_for(pool, pieces, [&](Index piece) {
    const Range owned(positions, piece, pieces);
    const auto pull = [&](Index row, Index p, float g, Index by_row, Index by_p) {
      if (!owned.holds(p)) return;
      // The normalisation will drop what lies along the descriptor. Where all are alike that is nearly everything, so
      // it is kept out of the sum, whose rounding would swamp the rest.
      const float scale = scales[row * positions + p], own_scale = scale < 1 / kNormFloor ? scale : 0;
      const float by_scale = scales[by_row * positions + by_p];
      const float *own = descriptors.at(row, p), *by = descriptors.at(by_row, by_p);
      float* __restrict sum = gradient.at(row, p);
      for (Index d = 0; d < channels; ++d) sum[d] += g * (by[d] * by_scale - own[d] * own_scale);
    };
    for (Index e = 0; e < count; ++e)
      for (Index q = 0; q < queries; ++q)
        for (Index p = 0; p < positions; ++p)
          for (Index c = 0; c < ways; ++c)
            for (Index j = 0; j < k; ++j) {
              const std::uint32_t name = *neighbours.at(e, q, p, c, j), per_image = positions;
              require(name < items * positions, "a neighbour lies outside the support");
              const Index row = *query.at(e, q), near_row = *support.at(e, name / per_image), near_p = name % per_image;
              pull(row, p, *grad.at(e, q, c), near_row, near_p);
              pull(near_row, near_p, *grad.at(e, q, c), row, p);
            }

    for (Index row = 0; row < rows; ++row)
      for (Index p = owned.begin; used[row] && p < owned.end; ++p) {
        const float *x = descriptors.at(row, p), scale = scales[row * positions + p];
        float* sum = gradient.at(row, p);
        // A norm at its floor is a constant.
        const float along = scale < 1 / kNormFloor ? dot(x, sum, channels) * scale : 0;
        for (Index d = 0; d < channels; ++d) sum[d] = (sum[d] - along * (x[d] * scale)) * scale;
      }
  });
}

}  // namespace
}  // namespace fsl
