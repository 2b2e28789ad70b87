// 3x3 convolutions by Winograd's method, with a rounded product at each point. A tile's row at one point is rounded
// alone, as any other row is, and that leaves the error where a direct product has it.
#pragma once

#include "cpu/tiles.h"
#include "engine/maps.h"
#include "engine/product.h"

namespace fsl {
namespace {

constexpr Index kPointBytes = 600'000;  // of a run's rounded tiles and a panel of their products

template <class Body>
FSL_INLINE void with_even_tile(Index tile, Body body) {
  require(tile == 2 || tile == 4, "a tile's side must be 2 or 4");
  tile == 2 ? body.template operator()<2>() : body.template operator()<4>();
}

// A panel's points are next to each other, in the order in which they are read.
inline void require_points(View<const Word, 3> packed, Index outputs, Index tile, Depth depth) {
  with_even_tile(tile, []<int>() {});
  require_packed("packed", packed, round_up(outputs, kPanel) * (tile + 2) * (tile + 2), depth);
}

void pack_points(Pool pool, In<4> filters, In<1> factors, Index tile, View<Word, 3> packed) {
  const Index outputs = filters.shape[0];
  const Depth depth(filters.shape[3]);
  require_shape("filters", filters, {outputs, 3, 3, depth.size});
  require_shape("factors", factors, {outputs});
  require_points(__builtin_bit_cast(View<const Word, 3>, packed), outputs, tile, depth);
  const Index points = (tile + 2) * (tile + 2), stride = round_up(depth.size, kWidth);
  parallel_for(pool, ceil_div(outputs, kPanel), [&](Index panel) {
    const Index first = panel * kPanel;
    const Workspace room({Rounded::size(depth, kPanel), points * kPanel * stride});
    const Rounded columns{depth, min(kPanel, outputs - first), room.words(0)};
    const auto row = [&](Index point, Index j) { return room.floats(1) + (j * points + point) * stride; };
    with_even_tile(tile, [&]<int Tile>() {
      for (Index j = 0; j < columns.rows; ++j)
        across<float>(depth.size, [&](Index i, auto lanes) {
          Floats half[Tile + 2][3];
          for (int r = 0; r < 3; ++r)
            spread<kTaps<Tile>>([&](int c) { return load(filters.at(first + j, r, c, i), lanes); },
                                [&](int across, Floats v) { half[across][r] = v; });
          for (int across = 0; across < Tile + 2; ++across)
            spread<kTaps<Tile>>([&](int r) { return half[across][r]; },
                                [&](int down, Floats v) { store(row(down * (Tile + 2) + across, j) + i, v); });
        });
    });
    for (Index point = 0; point < points; ++point) {
      columns.fill([&](Index j, Index) { return row(point, j); });
      for (Index j = 0; j < columns.rows; ++j) columns.scale(j, *factors.at(first + j));
      transpose_into(packed.at(panel * points + point), columns);
    }
  });
}

struct PointEnding {
  static constexpr bool pooled = false;
  In<4> skip;
  bool skips;
  Nonlinearity activate;
};

template <int Tile>
void convolve_tiles(const Step& step, const Tiling& tiling, Range tiles, Range panels) {
  constexpr Index kPoints = (Tile + 2) * (Tile + 2);
  const Layer& layer = step.layer;
  const Depth depth(step.x.channels);
  const Index each_point = Rounded::size(depth, tiles.size()) | kCacheLineFloats;
  Spectra of_tile(kPoints, 1, depth.size), products(kPoints, tiles.size(), kPanel);
  const Workspace room({kPoints * each_point, of_tile.size, products.size});
  of_tile.data = room.floats(1), of_tile.row_stride = 0, products.data = room.floats(2);
  const auto rounded = [&](Index point) { return Rounded{depth, tiles.size(), room.words(0) + point * each_point}; };

  const float* rows[kPoints];
  for (Index point = 0; point < kPoints; ++point) rows[point] = of_tile.at(point);
  for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
    for_runs(Range(depth.size, 0, 1), kChunkChannels, [&](Range chunk) {
      transform_tiles<kInputs<Tile>, true>(step.x.view<const float>(), tiling, 1, Range::of(tile, tile + 1), chunk,
                                           of_tile.placed(of_tile.data + chunk.begin), layer.origin.at(chunk.begin));
    });
    for (Index point = 0; point < kPoints; point += kRowsAtOnce)
      rounded(point).round_rows(rows + point, tile - tiles.begin, min(kRowsAtOnce, kPoints - point), each_point);
  }

  const Map& skip = step.skip.data ? step.skip : step.y;
  const PointEnding ending{skip.view<const float>(), step.skip.data != nullptr, Nonlinearity(layer)};
  [[maybe_unused]] const Multiplier multiplier;
  for (Index panel = panels.begin; panel < panels.end; ++panel) {
    for (Index point = 0; point < kPoints; ++point)
      multiply(rounded(point), layer.packed.at(panel * kPoints + point), products.at(point), kPanel);
    write_tiles<Tile>(products, tiling, tiles, Range::of(panel * kPanel, min(layer.channels, (panel + 1) * kPanel)),
                      layer.bias, ending, layer.height, layer.width, step.y.view<float>());
  }
}

// Threads take runs of tiles or, where tiles are few and weights many, a share of the panels each.
void convolve_by_points(Pool pool, const Step& step) {
  const Tiling tiling(step.x.view<const float>(), step.layer.tile);
  const Index tile_bytes = tiling.points() * (2 * step.x.channels + 64 + 4 * kPanel);
  const Index most = max<Index>(32, kPointBytes / tile_bytes), panels = ceil_div(step.layer.channels, kPanel);
  const Index blocks = ceil_div(tiling.count, kTileHeight);
  Index runs = ceil_div(blocks, most / kTileHeight);
  const Index parts = min(panels, ceil_div(pool.threads, runs));
  if (parts == 1) runs = min(blocks, round_up(runs, pool.threads));
  parallel_for(pool, runs * parts, [&](Index task) {
    const Range some(blocks, task / parts, runs);
    const Range tiles = Range::of(some.begin * kTileHeight, min(tiling.count, some.end * kTileHeight));
    with_even_tile(tiling.side,
                   [&]<int Tile>() { convolve_tiles<Tile>(step, tiling, tiles, Range(panels, task % parts, parts)); });
  });
}

}  // namespace
}  // namespace fsl
