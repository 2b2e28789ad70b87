// Intel's tile registers, all eight as 16 rows of 16 words. Tests replace the intrinsics, by FSL_EMULATED_AMX.
#pragma once

#ifdef FSL_EMULATED_AMX
#include FSL_EMULATED_AMX
#else
#include <immintrin.h>
#endif

#include "engine/rounding.h"

namespace fsl {
namespace {

static_assert(kWidth == 16);
constexpr Index kLeftBytes = kRowWords * sizeof(Word), kRightBytes = kPanel * sizeof(Word), kSumBytes = 64;

// A task holds one while it multiplies. Other libraries shape the tiles of the same threads otherwise.
struct Multiplier {
  Multiplier() {
    alignas(64) static constexpr struct {
      std::uint8_t palette = 1, reserved[15] = {};
      std::uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    _tile_loadconfig(&kShapes);
  }
  ~Multiplier() { _tile_release(); }
};

FSL_INLINE void begin_tile() {
  asm volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

template <class T>
FSL_INLINE void end_tile(T (&sums)[4][16][16]) {
  _tile_stored(0, sums[0], kSumBytes);
  _tile_stored(1, sums[1], kSumBytes);
  _tile_stored(2, sums[2], kSumBytes);
  _tile_stored(3, sums[3], kSumBytes);
}

}  // namespace
}  // namespace fsl
