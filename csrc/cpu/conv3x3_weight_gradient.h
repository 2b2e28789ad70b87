// The gradient of a convolution's weights. At each point, it is a product whose depth runs over tiles.
#pragma once

#include "cpu/tiles.h"

namespace fsl {
namespace {

constexpr Index kSummedTiles = 128;  // the longest float32 sum before the taps are taken from it

// Takes one row of points to its three columns of taps: the matrices 3 * row ... 3 * row + 2 of `half`.
template <int Tile>
[[gnu::noinline]] void gather_columns(Spectra products, Index outputs, Index inputs, Index row, Spectra half) {
  for (Index output = 0; output < outputs; ++output)
    for (Index i = 0; i < inputs; i += kLanes<float>)
      gather<kTaps<Tile>>([&](int j) FSL_INLINE_LAMBDA { return load(products.at(j, output) + i); },
                          [&](int c, Floats v) FSL_INLINE_LAMBDA { store(half.at(3 * row + c, output) + i, v); });
}

template <int Tile>
[[gnu::noinline]] void gather_rows(Spectra half, Range outputs, Range inputs, bool add, const Out<4> gradient) {
  for (Index output = 0; output < outputs.size(); ++output)
    for (Index c = 0; c < 3; ++c)
      across<float>(inputs.size(), [&](Index offset, auto lanes) FSL_INLINE_LAMBDA {
        gather<kTaps<Tile>>([&](int i) FSL_INLINE_LAMBDA { return load(half.at(3 * i + c, output) + offset); },
                            [&](int r, Floats v) FSL_INLINE_LAMBDA {
                              float* to = gradient.at(outputs.begin + output, r, c, inputs.begin + offset);
                              store(to, add ? load(to, lanes) + v : v, lanes);
                            });
      });
}

// What some tiles give to the weights of some outputs.
template <int Tile>
void add_tiles(In<4> grad, In<4> x, const Tiling& tiling, Range tiles, Range outputs, bool add, Out<4> gradient) {
  constexpr Index kSide = Tile + 2;
  const Range all_inputs(x.shape[3], 0, 1);
  const Spectra of_tiles(tiling.points(), tiles.size(), kBlockStride);
  Spectra products(kSide, kBlockChannels, kBlockStride), half(3 * kSide, kBlockChannels, kBlockChannels);
  const Index blocks = 1 + ceil_div(x.shape[3], kBlockChannels);
  products.data = workspace(products.size + half.size + blocks * of_tiles.size + of_tiles.point_stride);
  half.data = products.data + products.size;
  const Spectra of_grad = of_tiles.placed(half.data + half.size);
  const auto for_inputs = [&](auto body) {
    float* start = of_grad.data;
    for_runs(all_inputs, kBlockChannels, [&](Range run) { body(run, of_tiles.placed(start += of_tiles.size)); });
  };

  for_inputs([&](Range inputs, Spectra to) { transform_tiles<kInputs<Tile>>(x, tiling, 1, tiles, inputs, to); });
  for_runs(outputs, kBlockChannels, [&](Range block) {
    transform_tiles<kOutputs<Tile>>(grad, tiling, 0, tiles, block, of_grad);
    for_inputs([&](Range inputs, Spectra of_x) {
      for (Index i = 0, point = 0; i < kSide; ++i) {
        for (Index j = 0; j < kSide; ++j, ++point)
          multiply_block({of_grad.at(point), block.size(), 1, kBlockStride}, tiles.size(), of_x.at(point),
                         inputs.size(), products.at(j), /*add=*/false, of_x.at(point + 1));
        gather_columns<Tile>(products, block.size(), inputs.size(), i, half);
      }
      gather_rows<Tile>(half, block, inputs, add, gradient);
    });
  });
}

void conv3x3_weight_gradient(Pool pool, In<4> grad, In<4> x, Index tile, Out<4> gradient) {
  const Index inputs = x.shape[3], outputs = grad.shape[3], filter = 9 * inputs;
  require_shape("grad", grad, {x.shape[0], x.shape[1], x.shape[2], outputs});
  require_shape("gradient", gradient, {outputs, 3, 3, inputs});
  const Tiling tiling(x, tile);
  require(inputs > 0 && outputs > 0 && tiling.count > 0, "a convolution's gradient needs channels and pixels");
  advise_huge_pages(gradient);

  // Threads that share tiles each transform them. Those that share outputs each need a sum of their own.
  const Index blocks = ceil_div(tiling.count, kSummedTiles);
  const Index slices = min(blocks, max<Index>(1, pool.threads / max<Index>(1, outputs / kChunkChannels)));
  const Index parts = min(max<Index>(1, pool.threads / slices), ceil_div(outputs, kCacheLineFloats));
  const Buffer<float> others((slices - 1) * outputs * filter);
  const auto sum_of = [&](Index slice) {
    if (!slice) return gradient;
    return Out<4>{&others[(slice - 1) * outputs * filter], {outputs, 3, 3, inputs}, {filter, 3 * inputs, inputs, 1}};
  };

  parallel_for(pool, slices * parts, [&](Index task) {
    const Range slice(tiling.count, task / parts, slices);
    const Index steps = ceil_div(slice.size(), kSummedTiles);
    for (Index step = 0; step < steps; ++step) {
      Range tiles(slice.size(), step, steps);
      tiles.begin += slice.begin, tiles.end += slice.begin;
      with_tile(tile, [&]<int Tile>() {
        add_tiles<Tile>(grad, x, tiling, tiles, channel_run(outputs, task % parts, parts), /*add=*/step,
                        sum_of(task / parts));
      });
    }
  });
  parallel_for(pool, slices > 1 ? outputs : 0, [&](Index output) {
    for (Index slice = 1; slice < slices; ++slice)
      for (Index tap = 0; tap < 9; ++tap)
        add_scaled<float>(gradient.at(output, tap / 3, tap % 3), 1, sum_of(slice).at(output, tap / 3, tap % 3), inputs);
  });
}

}  // namespace
}  // namespace fsl
