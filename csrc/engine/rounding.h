// What the three kinds of product share: the layout of their operands, and the measures that set a row's scale.
//
// The depth of a product is cut into blocks, and each row of a block is rounded under a scale of its own. So the error
// does not grow with the depth, an outlier spoils only its own block, and a block of weights fits the first cache.
#pragma once

#include "cpu/scratch.h"
#include "engine/engine.h"

namespace fsl {
namespace {

using Words = Vector<Word>;
using Ints = Vector<std::int32_t>;
using Shorts = VectorOf<std::uint16_t, FSL_VECTOR_BYTES / 2>::Type;

constexpr Index kWidth = kLanes<float>;
constexpr Index kBlockDepth = 384;
constexpr Index kPanel = 2 * kWidth;  // the columns of a tile

// A row of the left factor is its words, and then these two. Rows are an odd number of cache lines apart.
constexpr Index kStep = kBlockDepth / 2;  // a float: what 1 stands for
constexpr Index kOffset = kStep + 1;      // what the row adds to each of its sums, and must be taken off
constexpr Index kRowWords = kStep + 16;
// A block of the right factor is kPanel such rows, transposed, with the steps and the offsets first.
constexpr Index kHeaderWords = 2 * kPanel;

constexpr float kRounder = 12582912;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits

// The weights that are needed next. A tile fetches its share of them into the second cache as it goes.
struct Ahead {
  std::uintptr_t address;
  Index bytes_a_word;

  FSL_INLINE void fetch(Index words) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += words * bytes_a_word;
  }
};

FSL_INLINE float step_of(const Word* row) { return __builtin_bit_cast(float, row[kStep]); }
FSL_INLINE void set_step(Word* row, float step) { row[kStep] = __builtin_bit_cast(Word, step); }

template <class V>
FSL_INLINE float largest_lane(V v) {
  if constexpr (sizeof v == 2 * sizeof(float)) {
    return max(v[0], v[1]);
  } else {
    typename VectorOf<float, sizeof v / 2>::Type halves[2];
    __builtin_memcpy(halves, &v, sizeof v);
    return largest_lane(max(halves[0], halves[1]));
  }
}

// Calls put(offset, vector) for the first `padded` numbers of a row of n, and then zeros.
template <class Put>
FSL_INLINE void across_padded(const float* x, Index n, Index padded, Put put) {
  across<float>(n, [&](Index i, auto lanes) FSL_INLINE_LAMBDA { put(i, load(x + i, lanes)); });
  for (Index i = round_up(n, kWidth); i < padded; i += kWidth) put(i, Floats{});
}

struct Extent {
  float largest, norm;
};

// `norm` may be too large, but never too small. Both are NaN if any number is.
FSL_INLINE Extent extent_of(const float* x, Index n) {
  Floats peaks[2] = {}, squares[2] = {};
  const auto take = [&](int chain, Floats v) FSL_INLINE_LAMBDA {
    peaks[chain] = max(peaks[chain], Floats(Words(v) & 0x7fffffff)), squares[chain] += v * v;
  };
  Index done = 0;
  for (; done + 2 * kWidth <= n; done += 2 * kWidth) take(0, load(x + done)), take(1, load(x + done + kWidth));
  across<float>(n - done, [&](Index i, auto lanes) FSL_INLINE_LAMBDA { take(0, load(x + done + i, lanes)); });
  const float largest = largest_lane(max(peaks[0], peaks[1])), total = sum_lanes(squares[0] + squares[1]);
  if (total != total) return {total, total};
  const bool squares_fit = 1e-15f < largest && largest < 1e15f;
  return {largest, squares_fit ? __builtin_sqrtf(total) : largest * __builtin_sqrtf(n)};
}

// For a row of zeros too, its inverse is finite.
FSL_INLINE float usable_step(float step) { return max(__FLT_MIN__, step); }

}  // namespace
}  // namespace fsl
