// Products of a few vectors with rows of a bank, which are read where they lie. Most heads are little else, and
// gathering an episode's rows would take longer than multiplying them.
#pragma once

#include "cpu/kernels.h"
#include "cpu/products.h"

namespace fsl {
namespace {

constexpr int kDotRows = kRegisters / 8, kDotVectors = 5;
constexpr Index kBlockFloats = 1 << 15;  // of the vectors, which stay in the second cache while the rows pass

// kDotRows rows, less `origin` if Centred, times themselves and times `Count` of the vectors from `first` on, into
// `products [kDotRows,vectors]`. `rows` goes on with as many that come next, and one that is needed later. Those are
// fetched meanwhile: no hardware can guess where they lie.
// Registers: 6 sums and 1 number for each row, and 1 vector.
template <bool Centred, int Count>
FSL_INLINE void dot_tile(const float* const (&rows)[2 * kDotRows + 1], const float* origin, Factor<float> vectors,
                         Index columns, Index first, float (&squares)[kDotRows], const Matrix<float>& products) {
  Floats sums[Count + 1][kDotRows] = {};
  const float* vector = vectors.data + first * vectors.row_step;
  const auto step = [&](Index d, auto lanes) FSL_INLINE_LAMBDA {
    const Floats shift = Centred ? in_register(load(origin + d, lanes)) : Floats{};
    Floats x[kDotRows];
    FSL_UNROLL
    for (int r = 0; r < kDotRows; ++r)
      x[r] = in_register(load(rows[r] + d, lanes) - shift), sums[Count][r] += x[r] * x[r];
    FSL_UNROLL
    for (int c = 0; c < Count; ++c) {
      const Floats v = in_register(load(vector + c * vectors.row_step + d, lanes));
      FSL_UNROLL
      for (int r = 0; r < kDotRows; ++r) sums[c][r] += x[r] * v;
    }
  };
  across_lines(columns, step, [&](Index d) FSL_INLINE_LAMBDA {
    FSL_UNROLL
    for (int r = kDotRows; r <= 2 * kDotRows; ++r) __builtin_prefetch(rows[r] + d, 0, 2);
  });
  FSL_UNROLL
  for (int r = 0; r < kDotRows; ++r) {
    squares[r] = sum_lanes(sums[Count][r]);
    FSL_UNROLL
    for (int c = 0; c < Count; ++c) products[r][first + c] = sum_lanes(sums[c][r]);
  }
}

// The same for all the vectors from `first` on, of which there may be none.
template <bool Centred>
[[gnu::noinline]] void dot_rows(const float* const (&rows)[2 * kDotRows + 1], const float* origin,
                                Factor<float> vectors, Index columns, Index first, float (&squares)[kDotRows],
                                const Matrix<float>& products) {
  do {
    with_constant<kDotVectors + 1>(vectors.rows - first + 1, [&]<int Count>() FSL_INLINE_LAMBDA {
      dot_tile<Centred, Count - 1>(rows, origin, vectors, columns, first, squares, products);
    });
  } while ((first += kDotVectors) < vectors.rows);
}

// sums [weights.rows,columns] = weights * (rows - origin), with `origin` only if Centred.
template <bool Centred>
[[gnu::noinline]] void weighted_sums(Factor<float> weights, const float* const* rows, Index count, const float* origin,
                                     Index columns, float* sums, Index stride) {
  const auto tile = [&]<int Vectors>(Index d, auto lanes) FSL_INLINE_LAMBDA {
    for (Index first = 0; first < weights.rows; first += kDotVectors)
      with_constant<kDotVectors>(weights.rows - first, [&]<int Count>() FSL_INLINE_LAMBDA {
        Floats totals[Count][Vectors] = {};
        const float* weight = weights.data + first * weights.row_step;
        for (Index i = 0; i < count; ++i) {
          Floats x[Vectors];
          FSL_UNROLL
          for (Index v = 0, at = d; v < Vectors; ++v, at += kLanes<float>)
            x[v] = in_register(load(rows[i] + at, lanes) - (Centred ? load(origin + at, lanes) : Floats{}));
          FSL_UNROLL
          for (int c = 0; c < Count; ++c) {
            FSL_UNROLL
            for (int v = 0; v < Vectors; ++v) totals[c][v] += weight[c * weights.row_step + i] * x[v];
          }
        }
        FSL_UNROLL
        for (int c = 0; c < Count; ++c) {
          FSL_UNROLL
          for (int v = 0; v < Vectors; ++v)
            store(sums + (first + c) * stride + d + v * kLanes<float>, totals[c][v], lanes);
        }
      });
  };
  constexpr int kMost = kRegisters / 8;
  Index done = 0;
  for (; done + kMost * kLanes<float> <= columns; done += kMost * kLanes<float>)
    tile.template operator()<kMost>(done, Whole{});
  if (kMost > 2 && done + 2 * kLanes<float> <= columns)
    tile.template operator()<2>(done, Whole{}), done += 2 * kLanes<float>;
  for (; done < columns; done += kLanes<float>)
    tile.template operator()<1>(done, Partial{min(kLanes<float>, columns - done)});
}

inline void require_rows(In<2> features, View<const Index, 2> rows, In<2> origins) {
  require_below("rows", rows, features.shape[0]);
  if (origins.shape[0]) require_shape("origins", origins, {rows.shape[0], features.shape[1]});
}

void row_products(Pool pool, In<2> features, View<const Index, 2> rows, In<3> vectors, In<2> origins, Out<3> products,
                  Out<2> squares) {
  const Index episodes = rows.shape[0], count = rows.shape[1], width = features.shape[1], k = vectors.shape[1];
  require_shape("vectors", vectors, {episodes, k, width});
  require_shape("products", products, {episodes, k, count});
  require_shape("squares", squares, rows.shape);
  require_rows(features, rows, origins);
  const Index pieces = pieces_for(pool.threads, episodes, count / 64);
  const Index most = kDotVectors * max<Index>(1, kBlockFloats / kDotVectors / max<Index>(1, width));
  const auto dot = origins.shape[0] ? dot_rows<true> : dot_rows<false>;
  parallel_for(pool, episodes * pieces, [&](Index task) {
    const Index e = task / pieces;
    const Range part(count, task % pieces, pieces);
    const Matrix<float> found(kDotRows, min(k, most));
    for (Index first = 0; first == 0 || first < k; first += most) {
      const Factor<float> block{vectors.at(e, first), min(most, k - first), vectors.stride[1], 1};
      for (Index i = part.begin; i < part.end; i += kDotRows) {
        const float* some[2 * kDotRows + 1];
        float own[kDotRows];
        for (Index r = 0; r <= 2 * kDotRows; ++r) some[r] = features.at(*rows.at(e, min(i + r, part.end - 1)));
        dot(some, origins.shape[0] ? origins.at(e) : nullptr, block, width, 0, own, found);
        for (Index r = 0; r < min<Index>(kDotRows, part.end - i); ++r) {
          *squares.at(e, i + r) = own[r];
          for (Index c = 0; c < block.rows; ++c) *products.at(e, first + c, i + r) = found[r][c];
        }
      }
    }
  });
}

// Only one triangle is multiplied.
void row_gram(Pool pool, In<2> features, View<const Index, 2> rows, Out<3> gram) {
  const Index count = rows.shape[1], width = features.shape[1];
  require_shape("gram", gram, {rows.shape[0], count, count});
  require_below("rows", rows, features.shape[0]);
  const Index runs = min(rows.shape[0], Index{16} * pool.threads);
  parallel_for(pool, runs, [&](Index run) {
    const Matrix<float> x(count, width), found(kDotRows, count);
    const Range some(rows.shape[0], run, runs);
    for (Index e = some.begin; e < some.end; ++e)
      for (Index i = 0; i < count; i += kDotRows) {
        const Index end = min(count, i + kDotRows);
        const float* next[2 * kDotRows + 1];
        float own[kDotRows];
        for (Index r = 0; r <= 2 * kDotRows; ++r) next[r] = features.at(*rows.at(e, min(i + r, count - 1)));
        for (Index r = i; r < end && width; ++r) __builtin_memcpy(x[r], next[r - i], width * sizeof(float));
        dot_rows<false>(next, nullptr, {x[0], end, x.stride, 1}, width, 0, own, found);
        for (Index r = i; r < end; ++r)
          for (Index c = 0; c <= r; ++c) *gram.at(e, r, c) = *gram.at(e, c, r) = found[r - i][c];
      }
  });
}

void row_sums(Pool pool, In<2> features, View<const Index, 2> rows, In<3> weights, In<2> origins, Out<3> sums) {
  const Index episodes = rows.shape[0], count = rows.shape[1], width = features.shape[1], k = weights.shape[1];
  require_shape("weights", weights, {episodes, k, count});
  require_shape("sums", sums, {episodes, k, width});
  require_rows(features, rows, origins);
  const Index pieces = pieces_for(pool.threads, episodes, k / kDotVectors);
  const auto sum = origins.shape[0] ? weighted_sums<true> : weighted_sums<false>;
  parallel_for(pool, episodes * pieces, [&](Index task) {
    const Index e = task / pieces;
    const Range part(k, task % pieces, pieces);
    const Buffer<const float*> some(count);
    for (Index i = 0; i < count; ++i) some[i] = features.at(*rows.at(e, i));
    sum({weights.at(e, part.begin), part.size(), weights.stride[1], 1}, some.data(), count,
        origins.shape[0] ? origins.at(e) : nullptr, width, sums.at(e, part.begin), sums.stride[1]);
  });
}

}  // namespace
}  // namespace fsl
