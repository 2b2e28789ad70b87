// Products of 16-bit integers as two signed bytes, for AMX and NEON, which multiply bytes far faster:
//   (256 a + b)(256 c + d) = 256 (256 ac + ad + bc) + bd,
// of which the last is left out. A row holds its high bytes, and then its low ones.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#else
#include "engine/amx.h"
#endif

#include "engine/rounding.h"

namespace fsl {
namespace {

constexpr Index kDepthUnit = 4 * kWidth;
constexpr float kLargestNumber = 32600;  // its high byte is 127, and kBlockDepth such products fit 32 bits

FSL_INLINE float step_for(const float* x, Index n) {
  return usable_step(extent_of(x, n).largest * (1 / kLargestNumber));
}
FSL_INLINE Word offset_for(const Word*, Index) { return 0; }

FSL_INLINE void round_row(const float* x, Index n, Index depth, float step, Word* row) {
  using Bytes = VectorOf<std::uint8_t, kWidth>::Type;
  const float factor = 1 / step;
  across_padded(x, n, depth, [&](Index i, Floats v) FSL_INLINE_LAMBDA {
    const Words rounded = Words(v * factor + kRounder);
    const Bytes high = __builtin_convertvector((rounded + 128) >> 8, Bytes);
    const Bytes low = __builtin_convertvector(rounded, Bytes);
    __builtin_memcpy(row + i / 4, &high, sizeof high);
    __builtin_memcpy(row + (depth + i) / 4, &low, sizeof low);
  });
  set_step(row, 16 * step);  // each factor takes half of the outer 256
}

FSL_INLINE Floats joined(Words high, Words cross) { return __builtin_convertvector(Ints(256 * high + cross), Floats); }

#ifdef __aarch64__

constexpr int kTileHeight = 4;
struct Multiplier {};

// Registers: 16 sums, 8 of the left and 4 of the right.
template <int, class Put>
FSL_INLINE void multiply_tile(const Word* left, Index rows, const Word* block, Index words, Ahead& ahead, Put put) {
  with_constant<kTileHeight>(rows, [&]<int Rows>() FSL_INLINE_LAMBDA {
    const Index low = words / 2;
    int32x4_t high[Rows][2] = {}, cross[Rows][2] = {};
    for (Index k = 0; k < low; k += 4) {
      ahead.fetch(8);
      int8x16_t a[Rows][2];
      FSL_UNROLL
      for (int i = 0; i < 2 * Rows; ++i) a[i / 2][i % 2] = int8x16_t(load(left + i / 2 * kRowWords + i % 2 * low + k));
      const auto word = [&]<int Lane>() FSL_INLINE_LAMBDA {
        FSL_UNROLL
        for (int v = 0; v < 2; ++v) {
          const Word* b = block + kHeaderWords + (k + Lane) * kPanel + v * kWidth;
          const int8x16_t b_high = int8x16_t(load(b)), b_low = int8x16_t(load(b + low * kPanel));
          FSL_UNROLL
          for (int r = 0; r < Rows; ++r) {
            high[r][v] = vdotq_laneq_s32(high[r][v], b_high, a[r][0], Lane);
            cross[r][v] = vdotq_laneq_s32(vdotq_laneq_s32(cross[r][v], b_low, a[r][0], Lane), b_high, a[r][1], Lane);
          }
        }
      };
      word.template operator()<0>(), word.template operator()<1>();
      word.template operator()<2>(), word.template operator()<3>();
    }
    FSL_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) put(i / 2, i % 2, joined(Words(high[i / 2][i % 2]), Words(cross[i / 2][i % 2])));
  });
}

#else

constexpr int kTileHeight = 16;

// Tiles: 0 and 1 are the high sums, 2 and 3 the crossed ones, 4 and 5 the left's two bytes, 6 and 7 the right's.
template <int, class Put>
FSL_INLINE void multiply_tile(const Word* left, Index rows, const Word* block, Index words, Ahead& ahead, Put put) {
  const Index low = words / 2;
  begin_tile();
  for (Index k = 0; k < low; k += 16) {
    const Word* b = block + kHeaderWords + k * kPanel;
    _tile_loadd(4, left + k, kLeftBytes);
    _tile_loadd(6, b, kRightBytes);
    _tile_dpbssd(0, 4, 6);
    _tile_loadd(5, left + low + k, kLeftBytes);
    _tile_dpbssd(2, 5, 6);
    _tile_loadd(7, b + kWidth, kRightBytes);
    _tile_dpbssd(1, 4, 7);
    _tile_dpbssd(3, 5, 7);
    _tile_loadd(6, b + low * kPanel, kRightBytes);
    _tile_dpbssd(2, 4, 6);
    _tile_loadd(7, b + low * kPanel + kWidth, kRightBytes);
    _tile_dpbssd(3, 4, 7);
    for (int line = 0; line < 16; ++line) ahead.fetch(2);
  }
  alignas(64) Word sums[4][16][16];
  end_tile(sums);
  for (Index r = 0; r < min<Index>(rows, kTileHeight); ++r)
    for (int v = 0; v < 2; ++v) put(r, v, joined(load(sums[v][r]), load(sums[2 + v][r])));
}

#endif

}  // namespace
}  // namespace fsl
