// `bn_pool_relu` with a ResNet's first pooling, of 3x3 windows that overlap. The normalised maps are the largest of the
// network, and are never written.
#pragma once

#include "cpu/bn_pool_relu.h"

namespace fsl {
namespace {

// Past the map's edge, the nearest pixel stands in. It cannot win twice, since a tie goes to the first.
template <class T>
FSL_INLINE void find_overlapping(const View<T, 4>& maps, Index image, Index row, Index column, T* (&pixels)[9]) {
  const auto near = [](Index place, Index side) { return min(side - 1, max<Index>(0, place)); };
  FSL_UNROLL
  for (int p = 0; p < 9; ++p)
    pixels[p] = maps.at(image, near(2 * row - 1 + p / 3, maps.shape[1]), near(2 * column - 1 + p % 3, maps.shape[2]));
}

// Calls body(column, channel, lanes, pooled) for each vector of a row of the output.
template <class Body>
FSL_INLINE void pool_overlapping(In<4> z, const Normalisation& normalisation, Index image, Index row, Body body) {
  for (Index column = 0; 2 * column < z.shape[2]; ++column) {
    Window<3> window;
    find_overlapping(z, image, row, column, window.z);
    FSL_UNROLL
    for (int p = 0; p < 9; ++p) window.skip[p] = normalisation.zeros(), window.names[p] = p;
    across<float>(z.shape[3], [&](Index i, auto lanes)
                                  FSL_INLINE_LAMBDA { body(column, i, lanes, normalisation.apply(window, i, lanes)); });
  }
}

inline void require_overlapping(In<4> z, const Index (&y)[4]) {
  require(
      y[0] == z.shape[0] && y[1] == ceil_div(z.shape[1], 2) && y[2] == ceil_div(z.shape[2], 2) && y[3] == z.shape[3],
      "the output has the wrong shape");
  require(z.shape[0] * z.shape[1] * z.shape[2] > 0, "statistics need at least one pixel");
}

void bn_overlap_relu(Pool pool, In<4> z, In<1> gamma, In<1> beta, double eps, double slope, Out<4> y, Out<1> mean,
                     Out<1> var) {
  require_overlapping(z, y.shape);
  require_channels(z.shape[3], gamma, beta, mean, var);
  advise_huge_pages(y);
  take_statistics(pool, z, mean, var);
  const Normalisation normalisation(gamma, beta, mean.data, var.data, eps);
  for_rows(pool, y.shape[0], y.shape[1], y.shape[2], [&](Index, Index image, Index first, Index end) {
    for (Index row = first; row < end; ++row)
      pool_overlapping(z, normalisation, image, row,
                       [&](Index column, Index i, auto lanes, const Pooled<3>& pooled) FSL_INLINE_LAMBDA {
                         store(y.at(image, row, column, i), pooled.best < 0 ? pooled.best * float(slope) : pooled.best,
                               lanes);
                       });
  });
}

void bn_overlap_relu_backward(Pool pool, In<4> grad, In<4> z, In<1> gamma, In<1> beta, double eps, double slope,
                              In<1> mean, In<1> var, Out<4> dz, Out<1> dgamma, Out<1> dbeta) {
  const Index channels = z.shape[3];
  require_overlapping(z, grad.shape);
  require_channels(channels, gamma, beta, mean, var, dgamma, dbeta);
  require_shape("dz", dz, z.shape);
  advise_huge_pages(dz);
  const Normalisation normalisation(gamma, beta, mean.data, var.data, eps);
  // Calls body(column, channel, lanes, pooled, the gradient before the activation) along a row of the output.
  const auto along = [&](Index image, Index row, auto body) FSL_INLINE_LAMBDA {
    pool_overlapping(z, normalisation, image, row,
                     [&](Index column, Index i, auto lanes, const Pooled<3>& pooled) FSL_INLINE_LAMBDA {
                       const Floats upstream = load(grad.at(image, row, column, i), lanes);
                       body(column, i, lanes, pooled, pooled.best <= 0 ? upstream * float(slope) : upstream);
                     });
  };

  const ChannelSums sums(channels);
  for_rows(pool, grad.shape[0], grad.shape[1], grad.shape[2], [&](Index task, Index image, Index first, Index end) {
    for (Index row = first; row < end; ++row)
      along(image, row, [&](Index, Index i, auto, const Pooled<3>& pooled, Floats g) FSL_INLINE_LAMBDA {
        add_to(sums.run(task, 0) + i, g), add_to(sums.run(task, 1) + i, g * pooled.best_centred);
      });
    sums.carry(task, [](Index, double&, double&) {});
  });
  const Matrix<float> line = normalisation.line_through(sums, z, dgamma, dbeta);

  // Neighbouring rows of the output add to one row of dz, so a task has a whole image.
  parallel_for(pool, z.shape[0], [&](Index image) {
    for (Index row = 0; row < grad.shape[1]; ++row) {
      for (Index r = 2 * row; r < min(z.shape[1], 2 * row + 2); ++r)
        for (Index c = 0; c < z.shape[2]; ++c)
          across<float>(channels, [&, from = z.at(image, r, c), to = dz.at(image, r, c)](Index i,
                                                                                         auto lanes) FSL_INLINE_LAMBDA {
            const Floats centred = load(from + i, lanes) - load(normalisation.mean() + i);
            store(to + i, -load(normalisation.scale() + i) * (load(line[0] + i) + load(line[1] + i) * centred), lanes);
          });
      float* to[9];
      along(image, row, [&](Index column, Index i, auto lanes, const Pooled<3>& pooled, Floats g) FSL_INLINE_LAMBDA {
        if (!i) find_overlapping(dz, image, row, column, to);
        g *= load(normalisation.scale() + i);
        FSL_UNROLL
        for (int p = 0; p < 9; ++p)
          store(to[p] + i, load(to[p] + i, lanes) + (pooled.winner == float(p) ? g : Floats{}), lanes);
      });
    }
  });
}

}  // namespace
}  // namespace fsl
