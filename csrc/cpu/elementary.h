// The exponential and the logarithm of vectors, to float32's last digit or two.
#pragma once

#include "cpu/simd.h"

namespace fsl {
namespace {

using Bits = Vector<std::uint32_t>;

// Below -35 it is that of -35, so that no product of two is subnormal, which would be slow.
FSL_INLINE Floats exponential(Floats x) {
  constexpr float kShift = 12582912 + 127;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  x = min(Floats{} + 88, max(Floats{} - 35, x));
  const Floats shifted = x * 1.44269504f + kShift, whole = shifted - kShift;
  const Floats r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f;
  Floats series = Floats{} + 1;
  FSL_UNROLL
  for (int term = 7; term > 0; --term) series = 1 + series * (r * (1.f / term));
  return series * Floats(Bits(shifted) << 23);
}

// Of positive, normal numbers.
FSL_INLINE Floats logarithm(Floats x) {
  constexpr std::uint32_t kRootHalf = 0x3f3504f3;
  const auto exponent = Vector<std::int32_t>(Bits(x) - kRootHalf) >> 23;
  const Floats near_one = Floats(Bits(x) - (Bits(exponent) << 23)), s = (near_one - 1) / (near_one + 1), t = s * s;
  const Floats atanh = s + s * t * (1.f / 3 + t * (1.f / 5 + t * (1.f / 7 + t * (1.f / 9))));
  return __builtin_convertvector(exponent, Floats) * 0.693147181f + 2 * atanh;
}

FSL_INLINE Floats square_root(Floats x) {
  Floats root;
  FSL_UNROLL
  for (int lane = 0; lane < kLanes<float>; ++lane) root[lane] = __builtin_sqrtf(x[lane]);
  return root;
}

}  // namespace
}  // namespace fsl
