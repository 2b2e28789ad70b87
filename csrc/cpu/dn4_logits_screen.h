// A first search in 16-bit integers, of which x86 multiplies up to twice as many as of floats. It names a few
// candidates for each query descriptor, and bounds the cosine of every other one. In 8 bits the bound would be wider
// than the gaps between real descriptors, and would exclude nothing.
#pragma once

#include "cpu/products.h"

namespace fsl {
namespace {

using Ints = Vector<std::int32_t>;

struct Descriptor {
  const float* values;
  float scale;  // its inverse norm; NaN keeps it out of the ranking
  std::int32_t name;
};

// sums + a.low * b.low + a.high * b.high, for the 16-bit halves of each lane
FSL_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
#ifdef __AVX512F__
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // so that the rest needs no more than AVX-512F
  return sums;
#elif defined(__AVX2__) && FSL_VECTOR_BYTES == 32
  Ints products;  // in assembly, GCC keeps a tile in its 16 registers
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  return sums;
#else
  return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

class Screen {
 public:
  static constexpr Index kSpare = 2;  // candidates beyond k

  static bool pays(Index candidates, Index channels, Index k) {
#ifdef __AVX512F__
    if (!__builtin_cpu_supports("avx512vnni")) return false;
#endif
    const Index fewest = (channels < 256 ? 64 : 20) * (k + kSpare);  // a candidate costs about that many others
    return kLanes<float> >= 8 && fewest <= candidates && candidates <= 1 << 16 && channels <= 1024;
  }

  Screen(const Descriptor* queries, Index count, Index channels, Index k)
      : channels_(channels),
        pairs_(ceil_div(channels, 2)),
        kept_(k + kSpare),
        panels_(ceil_div(count, kPanel)),
        queries_(panels_ * pairs_ * kPanel),
        query_errors_(count),
        ranks_(panels_ * kVectors * kept_) {
    const Buffer<std::int32_t> row(pairs_);
    for (Index i = 0; i < count; ++i) {
      query_errors_[i] = quantise(queries[i], row.data());
      for (Index d = 0; d < pairs_; ++d) queries_[(i / kPanel * pairs_ + d) * kPanel + i % kPanel] = row[d];
    }
  }

  void search(const Descriptor* support, Index count) {
    for (places_ = 1; places_ < count;) places_ *= 2;
    for (Index i = 0; i < ranks_.size(); ++i) ranks_[i] = Ints{} + INT32_MIN;
    const Index most = round_up(kBlockPairs / pairs_, kTileRows);
    const Buffer<std::int32_t> block(min(most, count) * pairs_);
    support_error_ = 0;
    for (Index first = 0; first < count; first += most) {
      const Index size = min(most, count - first);
      for (Index i = 0; i < size; ++i)
        support_error_ = max(support_error_, quantise(support[first + i], &block[i * pairs_]));
      for (Index panel = 0; panel < panels_; ++panel) rank_block(panel, block.data(), first, size);
    }
  }

  // The place in the support of one of a query's k + kSpare candidates.
  Index candidate(Index query, Index j) const { return rank(query, j) & (places_ - 1); }

  // No descriptor but the candidates has a larger cosine.
  float bound(Index query) const {
    const float last = (rank(query, kept_ - 1) | (places_ - 1)) / (kUnit * kUnit);
    return last + query_errors_[query] + support_error_ + kRounding;
  }

 private:
  static constexpr int kVectors = kLanes<float> == 16 ? 4 : 2;
  static constexpr Index kPanel = kVectors * kLanes<float>, kBlockPairs = 1 << 16;
  static constexpr float kUnit = 32760;      // leaves room for a norm that was rounded down
  static constexpr float kRounding = 4e-6f;  // of float32, and the product of two descriptors' errors

  std::int32_t rank(Index query, Index j) const {
    return ranks_[query / kLanes<float> * kept_ + j][query % kLanes<float>];
  }

  // Returns how far the other factor's rounding can move a product with this one: half a step for its 1-norm.
  float quantise(const Descriptor& x, std::int32_t* to) const {
    using Shorts = VectorOf<std::int16_t, FSL_VECTOR_BYTES / 2>::Type;
    const float factor = x.scale * kUnit;
    Floats magnitudes = {};
    to[pairs_ - 1] = 0;
    across<float>(channels_, [&](Index d, auto lanes) FSL_INLINE_LAMBDA {
      Floats v = load(x.values + d, lanes) * factor;
      v = v == v ? v : Floats{};
      const Floats magnitude = max(v, -v) + 0.5f;
      const Shorts rounded =
          __builtin_convertvector(__builtin_convertvector(v < 0 ? -magnitude : magnitude, Ints), Shorts);
      if (d + kLanes<float> <= channels_)
        __builtin_memcpy(to + d / 2, &rounded, sizeof rounded);
      else
        __builtin_memcpy(to + d / 2, &rounded, 2 * (channels_ - d));
      magnitudes += magnitude;
    });
    return 0.51f * sum_lanes(magnitudes) / (kUnit * kUnit);
  }

  // A product's lowest bits give way to its place, so that min and max sort both at once.
  [[gnu::noinline]] void rank_block(Index panel, const std::int32_t* block, Index first, Index count) const {
    const Index pairs = pairs_, kept = kept_;
    const std::int32_t* const queries = &queries_[panel * pairs * kPanel];
    const std::int32_t high_bits = -places_;
    for (Index i = 0; i < count; i += kTileRows)
      with_constant<kTileRows>(count - i, [&]<int Rows>() FSL_INLINE_LAMBDA {
        Ints sums[kVectors][Rows] = {};
        for (Index d = 0; d < pairs; ++d) {
          Ints row[kVectors];
          FSL_UNROLL
          for (int v = 0; v < kVectors; ++v) row[v] = load(queries + d * kPanel + v * kLanes<float>);
          FSL_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Ints pair = Ints{} + block[(i + r) * pairs + d];
            FSL_UNROLL
            for (int v = 0; v < kVectors; ++v) sums[v][r] = add_pair_products(sums[v][r], row[v], pair);
          }
        }
        FSL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          FSL_UNROLL
          for (int r = 0; r < Rows; ++r) sums[v][r] = (sums[v][r] & high_bits) | std::int32_t(first + i + r);
        }
        Ints* ranks = &ranks_[panel * kVectors * kept];
        for (Index j = 0; j < kept; ++j) {
          FSL_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            Ints best = ranks[v * kept + j];
            FSL_UNROLL
            for (int r = 0; r < Rows; ++r) {
              const Ints candidate = sums[v][r];
              sums[v][r] = min(best, candidate), best = max(best, candidate);
            }
            ranks[v * kept + j] = best;
          }
        }
      });
  }

  const Index channels_, pairs_, kept_, panels_;
  const Buffer<std::int32_t> queries_;  // [panels,pairs,kPanel]
  const Buffer<float> query_errors_;
  const Buffer<Ints> ranks_;  // [panels,kVectors,kept]
  std::int32_t places_ = 0;   // a power of two
  float support_error_ = 0;
};

}  // namespace
}  // namespace fsl
