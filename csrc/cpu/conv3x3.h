// A task transforms a block of tiles, and then makes 64 output channels of them at a time. The weights are transformed
// in cache, a row of points just before its products: kept whole they would be 2 to 9 times their size, and reading
// that from memory takes as long as making it.
#pragma once

#include "cpu/tiles.h"

namespace fsl {
namespace {

constexpr Index kBlockTiles = 96;

// Copies the taps of some inputs and outputs into `to [inputs,9,kBlockChannels]`, with zeros up to a whole vector.
// `transposed` gives the taps of the input's gradient: `weight`'s outputs are the inputs, and each filter is reversed.
[[gnu::noinline]] void copy_taps(In<4> weight, bool transposed, Range inputs, Range outputs, float* to) {
  const auto place = [&](Index input, Index tap) { return to + (input * 9 + tap) * kBlockChannels; };
  if (transposed) {
    for (Index input = 0; input < inputs.size(); ++input)
      for (Index tap = 0; tap < 9; ++tap) {
        const float* from = weight.at(inputs.begin + input, tap / 3, tap % 3, outputs.begin);
        across<float>(outputs.size(), [&](Index i, auto lanes) FSL_INLINE_LAMBDA {
          store(place(input, 8 - tap) + i, load(from + i, lanes));
        });
      }
    return;
  }
  for (Index first = 0; first < outputs.size(); first += kLanes<float>)
    for (Index tap = 0; tap < 9; ++tap) {
      const float* from = weight.at(outputs.begin + first, tap / 3, tap % 3, inputs.begin);
      across<float>(inputs.size(), [&](Index i, auto lanes) FSL_INLINE_LAMBDA {
        Floats square[kLanes<float>];
        FSL_UNROLL
        for (int r = 0; r < kLanes<float>; ++r)
          square[r] = first + r < outputs.size() ? load(from + r * weight.stride[0] + i, lanes) : Floats{};
        transpose(square);
        FSL_UNROLL
        for (int r = 0; r < kLanes<float>; ++r)
          if (i + r < inputs.size()) store(place(i + r, tap) + first, square[r]);
      });
    }
}

// One row of points of the copied taps.
template <int Tile>
[[gnu::noinline]] void transform_taps(const float* taps, Index inputs, Index outputs, int row, Spectra spectra) {
  constexpr auto& T = kTaps<Tile>;
  const bool negated = row < T.kPaired && row % 2;
  const float* factors = T.rows[row - negated];
  const float top = factors[0], middle = negated ? -factors[1] : factors[1], bottom = factors[2];
  for (Index input = 0; input < inputs; ++input)
    for (Index i = 0; i < outputs; i += kLanes<float>) {
      const auto tap = [&](int t) FSL_INLINE_LAMBDA { return load(taps + (input * 9 + t) * kBlockChannels + i); };
      spread<kTaps<Tile>>([&](int c)
                              FSL_INLINE_LAMBDA { return top * tap(c) + middle * tap(3 + c) + bottom * tap(6 + c); },
                          [&](int j, Floats v) FSL_INLINE_LAMBDA { store(spectra.at(j, input) + i, v); });
    }
}

void conv3x3(Pool pool, In<4> x, In<4> weight, bool transposed, In<1> bias, In<4> skip, double slope, bool pooled,
             Index tile, Out<4> y) {
  const Index height = x.shape[1], width = x.shape[2], inputs = x.shape[3], outputs = y.shape[3];
  require(inputs > 0 && outputs > 0, "a convolution needs at least one input and one output channel");
  require_shape("weight", weight, {transposed ? inputs : outputs, 3, 3, transposed ? outputs : inputs});
  require_shape("bias", bias, {bias.shape[0] ? outputs : 0});
  const Ending ending({x.shape[0], height, width, outputs}, skip, slope, pooled, y.shape);
  const Tiling tiling(x, tile);
  require(!pooled || tile % 2 == 0, "pooling needs tiles of an even side");
  if (!tiling.count) return;
  advise_huge_pages(y);

  // Threads that share a block of tiles each transform it, and those that share outputs each transform their weights.
  Index blocks = ceil_div(tiling.count, kBlockTiles), parts = 1;
  if (blocks < pool.threads) parts = min(ceil_div(pool.threads, blocks), ceil_div(outputs, kBlockChannels / 2));
  if (parts * blocks > pool.threads || parts == 1) blocks = min(tiling.count, round_up(blocks, pool.threads));

  parallel_for(pool, blocks * parts, [&](Index task) {
    const Range tiles(tiling.count, task / parts, blocks), all_inputs(inputs, 0, 1);
    const Index side = tile + 2, chunks = ceil_div(inputs, kChunkChannels);
    const Index depth = ceil_div(ceil_div(inputs, kCacheLineFloats), chunks) * kCacheLineFloats;
    Spectra of_x(tiling.points(), tiles.size(), depth), of_taps(side, depth, kBlockStride);
    Spectra products(tiling.points(), tiles.size(), kBlockStride);
    const Index tap_floats = depth * 9 * kBlockChannels;
    float* const taps = workspace(tap_floats + of_taps.size + products.size + chunks * of_x.size + of_x.point_stride);
    of_taps.data = taps + tap_floats, products.data = of_taps.data + of_taps.size;
    const auto for_chunks = [&](auto body) {
      float* start = products.data + products.size;
      for_runs(all_inputs, kChunkChannels, [&](Range chunk) { body(chunk, of_x.placed(start)), start += of_x.size; });
    };

    with_tile(tile, [&]<int Tile>() {
      for_chunks([&](Range chunk, Spectra to) { transform_tiles<kInputs<Tile>>(x, tiling, 1, tiles, chunk, to); });
      for_runs(channel_run(outputs, task % parts, parts), kBlockChannels, [&](Range block) {
        for_chunks([&](Range chunk, Spectra from) {
          copy_taps(weight, transposed, chunk, block, taps);
          for (Index i = 0, point = 0; i < side; ++i) {
            transform_taps<Tile>(taps, chunk.size(), block.size(), i, of_taps);
            for (Index j = 0; j < side; ++j, ++point)
              multiply_block({from.at(point), tiles.size(), from.row_stride, 1}, chunk.size(), of_taps.at(j),
                             block.size(), products.at(point), /*add=*/chunk.begin, from.at(point + 1));
          }
        });
        write_tiles<Tile>(products, tiling, tiles, block, bias, ending, height, width, y);
      });
    });
  });
}

}  // namespace
}  // namespace fsl
