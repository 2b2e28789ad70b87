// What both convolution kernels are made of: maps cut into tiles, their values at Winograd's points, and the product
// that is taken at each point.
#pragma once

#include "cpu/activation.h"
#include "cpu/kernels.h"
#include "cpu/products.h"
#include "cpu/winograd.h"

namespace fsl {
namespace {

constexpr Index kBlockChannels = 64;   // the columns of a product
constexpr Index kChunkChannels = 128;  // its depth, at which the right factor fills the first-level cache
// An odd number of cache lines, so that rows fall into every set of the cache.
constexpr Index kBlockStride = kBlockChannels + kCacheLineFloats;

// One of `parts` nearly equal runs of channels, each starting on a cache line.
inline Range channel_run(Index channels, Index part, Index parts) {
  Range run(ceil_div(channels, kCacheLineFloats), part, parts);
  run.begin *= kCacheLineFloats, run.end = min(channels, run.end * kCacheLineFloats);
  return run;
}

// Calls body(run) for nearly equal runs of at most `most` of the channels.
template <class Body>
FSL_INLINE void for_runs(Range channels, Index most, Body body) {
  const Index parts = ceil_div(channels.size(), most);
  for (Index part = 0; part < parts; ++part) {
    Range run = channel_run(channels.size(), part, parts);
    run.begin += channels.begin, run.end += channels.begin;
    body(run);
  }
}

// Into the second-level cache. A tile touches more streams of memory than the hardware follows by itself.
FSL_INLINE void fetch_ahead(const float* here, Index floats) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<std::intptr_t>(here) + floats * Index(sizeof(float))), 0, 2);
}

// Tiles are numbered along the rows of each map, and on through the batch.
struct Tiling {
  struct Corner {
    Index image, row, column;
  };

  Tiling(In<4> maps, Index side) : side(side) {
    require(kSmallestTile <= side && side <= kLargestTile, "a tile's side must lie between 2 and 7");
    down = ceil_div(maps.shape[1], side), along = ceil_div(maps.shape[2], side);
    count = maps.shape[0] * down * along;
  }
  Corner corner(Index tile) const { return {tile / along / down, tile / along % down * side, tile % along * side}; }
  Index points() const { return (side + 2) * (side + 2); }

  Index side, down, along, count;
};

// A matrix for each point, in memory that something else owns.
struct Spectra {
  Spectra(Index points, Index rows, Index row_stride)
      : row_stride(row_stride),
        point_stride((ceil_div(rows * row_stride, kCacheLineFloats) | 1) * kCacheLineFloats),
        size(points * point_stride) {}
  float* at(Index point, Index row = 0) const { return data + point * point_stride + row * row_stride; }
  Spectra placed(float* start) const {
    Spectra there = *this;
    there.data = start;
    return there;
  }

  Index row_stride, point_stride, size;
  float* data = nullptr;
};

// Fills a row of `spectra` for each tile, with zeros up to a whole vector. A tile is read with `margin` around it.
// With `Shifted`, each pixel is measured from `origin`, which starts at the first of the channels.
template <auto& T, bool Shifted = false>
[[gnu::noinline]] void transform_tiles(In<4> maps, const Tiling& tiling, Index margin, Range tiles, Range channels,
                                       Spectra spectra, const float* origin = nullptr) {
  static constexpr float kOutside[kChunkChannels] = {};
  const Index next_tile = tiling.side * maps.stride[2];
  for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
    const Tiling::Corner corner = tiling.corner(tile);
    const float* pixels[T.kSize][T.kSize];
    for (int r = 0; r < T.kSize; ++r)
      for (int c = 0; c < T.kSize; ++c) {
        const Index row = corner.row + r - margin, column = corner.column + c - margin;
        const bool inside = 0 <= row && row < maps.shape[1] && 0 <= column && column < maps.shape[2];
        pixels[r][c] = inside ? maps.at(corner.image, row, column, channels.begin) : kOutside;
      }
    across<float>(channels.size(), [&](Index offset, auto lanes) FSL_INLINE_LAMBDA {
      const Floats shift = Shifted ? load(origin + offset, lanes) : Floats{};
      Floats half[T.kPoints][T.kSize];
      FSL_ROLLED
      for (int r = 0; r < T.kSize; ++r)
        spread<T>(
            [&](int c) FSL_INLINE_LAMBDA {
              fetch_ahead(pixels[r][c] + offset, next_tile);
              return load(pixels[r][c] + offset, lanes) - shift;
            },
            [&](int j, Floats v) FSL_INLINE_LAMBDA { half[j][r] = v; });
      FSL_ROLLED
      for (int j = 0; j < T.kPoints; ++j) {
        float* to = spectra.at(j, tile - tiles.begin) + offset;
        spread<T>([&](int r) FSL_INLINE_LAMBDA { return half[j][r]; },
                  [&](int i, Floats v) FSL_INLINE_LAMBDA {
                    float* place = to + i * T.kPoints * spectra.point_stride;
                    fetch_ahead(place, spectra.row_stride), store(place, v);
                  });
      }
    });
  }
}

// From the products at the points to the outputs of the tiles. `End` has the members of an `Ending`.
template <int Tile, class End>
[[gnu::noinline]] void write_tiles(Spectra products, const Tiling& tiling, Range tiles, Range outputs, In<1> bias,
                                   const End ending, Index height, Index width, const Out<4> y) {
  constexpr int kPoints = Tile + 2;
  for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
    const Tiling::Corner corner = tiling.corner(tile);
    const Index rows = min<Index>(Tile, height - corner.row), columns = min<Index>(Tile, width - corner.column);
    across<float>(outputs.size(), [&](Index offset, auto lanes) FSL_INLINE_LAMBDA {
      const Index channel = outputs.begin + offset;
      Floats half[Tile][kPoints], values[Tile][Tile];
      FSL_ROLLED
      for (int j = 0; j < kPoints; ++j) {
        const float* from = products.at(j, tile - tiles.begin) + offset;
        gather<kOutputs<Tile>>(
            [&](int i) FSL_INLINE_LAMBDA {
              const float* place = from + i * kPoints * products.point_stride;
              return fetch_ahead(place, products.row_stride), load(place);
            },
            [&](int r, Floats v) FSL_INLINE_LAMBDA { half[r][j] = v; });
      }
      const Floats shift = bias.shape[0] ? load(bias.at(channel), lanes) : Floats{};
      FSL_ROLLED
      for (Index r = 0; r < rows; ++r) {
        const Index row = corner.row + r;
        const float* skip = ending.skips ? ending.skip.at(corner.image, row, corner.column, channel) : nullptr;
        float* to = ending.pooled ? nullptr : y.at(corner.image, row, corner.column, channel);
        gather<kOutputs<Tile>>([&](int j) FSL_INLINE_LAMBDA { return half[r][j]; },
                               [&](int c, Floats v) FSL_INLINE_LAMBDA {
                                 if (c >= columns) return;
                                 v += shift;
                                 if (skip) {
                                   fetch_ahead(skip, (Tile + c) * ending.skip.stride[2]);
                                   v += load(skip + c * ending.skip.stride[2], lanes);
                                 }
                                 if (to) {
                                   fetch_ahead(to, (Tile + c) * y.stride[2]);
                                   return store(to + c * y.stride[2], ending.activate(v), lanes);
                                 }
                                 values[r][c] = v;
                               });
      }
      if (!ending.pooled) return;
      for (Index r = 0; r < rows && (corner.row + r) / 2 < y.shape[1]; r += 2)
        for (Index c = 0; c < columns && (corner.column + c) / 2 < y.shape[2]; c += 2) {
          const Index r1 = min(r + 1, rows - 1), c1 = min(c + 1, columns - 1);
          const Floats best = larger(larger(values[r][c], values[r][c1]), larger(values[r1][c], values[r1][c1]));
          store(y.at(corner.image, (corner.row + r) / 2, (corner.column + c) / 2, channel), ending.activate(best),
                lanes);
        }
    });
  }
}

constexpr int kTileVectors = kRegisters / 8;  // 6 rows of them leave room for the factors

// c = a b, or with `add`, c += a b. The rows of b and c are kBlockStride apart, and padded to whole vectors.
// Meanwhile it fetches as many floats from `ahead` as a holds.
[[gnu::noinline, maybe_unused]] void multiply_block(Factor<float> a, Index depth, const float* b, Index columns,
                                                    float* c, bool add, const float* ahead) {
  const Index vectors = ceil_div(columns, kLanes<float>);
  for (Index i = 0; i < a.rows; i += kTileRows)
    for (Index first = 0; first < vectors; first += kTileVectors)
      with_constant<kTileRows>(a.rows - i, [&]<int Rows>() FSL_INLINE_LAMBDA {
        with_constant<kTileVectors>(vectors - first, [&]<int Vectors>() FSL_INLINE_LAMBDA {
          const float *left = a.data + i * a.row_step, *right = b + first * kLanes<float>, *fetch = ahead + i * depth;
          float* to = c + i * kBlockStride + first * kLanes<float>;
          Floats sums[Rows][Vectors];
          FSL_UNROLL
          for (int r = 0; r < Rows; ++r) {
            FSL_UNROLL
            for (int v = 0; v < Vectors; ++v) {
              sums[r][v] = Floats{};
              __builtin_prefetch(to + r * kBlockStride + v * kLanes<float>, 1);
            }
          }
          for (Index k = 0; k < depth; ++k, left += a.depth_step, right += kBlockStride, fetch += kTileRows) {
            __builtin_prefetch(fetch, 0, 2);
            Floats row[Vectors];
            FSL_UNROLL
            for (int v = 0; v < Vectors; ++v) row[v] = load(right + v * kLanes<float>);
            FSL_UNROLL
            for (int r = 0; r < Rows; ++r) {
              FSL_UNROLL
              for (int v = 0; v < Vectors; ++v) sums[r][v] += left[r * a.row_step] * row[v];
            }
          }
          FSL_UNROLL
          for (int r = 0; r < Rows; ++r) {
            FSL_UNROLL
            for (int v = 0; v < Vectors; ++v) {
              float* place = to + r * kBlockStride + v * kLanes<float>;
              store(place, add ? load(place) + sums[r][v] : sums[r][v]);
            }
          }
        });
      });
}

}  // namespace
}  // namespace fsl
