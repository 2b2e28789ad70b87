// Products of bfloat16 on AMX: a third of the multiplications of bytes.h, at ten times the error.
#pragma once

#include "engine/amx.h"

namespace fsl {
namespace {

constexpr Index kDepthUnit = 2 * kWidth;
constexpr int kTileHeight = 32;

FSL_INLINE float step_for(const float*, Index) { return 1; }
FSL_INLINE Word offset_for(const Word*, Index) { return 0; }

FSL_INLINE void round_row(const float* x, Index n, Index depth, float step, Word* row) {
  across_padded(x, n, depth, [&](Index i, Floats v) FSL_INLINE_LAMBDA {
    // The carry of rounding could turn a NaN into a number.
    const Shorts rounded = __builtin_convertvector(v == v ? (Words(v) + 0x8000) >> 16 : Words{} + 0x7fc0, Shorts);
    __builtin_memcpy(row + i / 2, &rounded, sizeof rounded);
  });
  set_step(row, step);
}

// Tiles: 0 to 3 are the sums, 4 and 5 the left's upper and lower rows, 6 and 7 the right's.
template <int, class Put>
FSL_INLINE void multiply_tile(const Word* left, Index rows, const Word* block, Index words, Ahead& ahead, Put put) {
  begin_tile();
  for (Index k = 0; k < words; k += 16) {
    const Word* b = block + kHeaderWords + k * kPanel;
    _tile_loadd(4, left + k, kLeftBytes);
    _tile_loadd(6, b, kRightBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, b + kWidth, kRightBytes);
    _tile_dpbf16ps(1, 4, 7);
    if (rows > 16) {
      _tile_loadd(5, left + 16 * kRowWords + k, kLeftBytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    for (int line = 0; line < 8; ++line) ahead.fetch(2);
  }
  alignas(64) float sums[4][16][16];
  end_tile(sums);
  for (Index r = 0; r < min<Index>(rows, kTileHeight); ++r)
    for (int v = 0; v < 2; ++v) put(r, v, load(sums[r / 16 * 2 + v][r % 16]));
}

}  // namespace
}  // namespace fsl
