// Gathers, averages and scores in one pass over the rows that an episode uses.
#pragma once

#include "checks.h"
#include "cpu/classes.h"
#include "cpu/row_products.h"

namespace fsl {
namespace {

// Columns at a time. It keeps five prototypes in the first-level cache, and bounds the length of a float32 sum.
constexpr Index kPrototypeSpan = 1024;

// How much larger than a squared distance the terms of its expansion may be: three bits of precision.
constexpr float kCancellationLimit = 8;

[[gnu::noinline]] float squared_distance(const float* a, const float* b, Index n) {
  return sum_across<float>(n, [=](Index d, auto lanes) {
    const Floats difference = load(a + d, lanes) - load(b + d, lanes);
    return difference * difference;
  });
}

// A squared distance is expanded as |z|^2 - 2 <z, P> + |P|^2, which halves the arithmetic but can cancel. So z and P
// are taken from the first prototype, not from the origin, and a pair that still cancels is done again by differences.
template <bool Cosine>
void score_prototypes(In<2> features, const Episodes& episodes, Index e, Range part, Matrix<float>& means,
                      Matrix<float>& offsets, Out<3> logits, Out<2> norms) {
  const Index ways = episodes.ways, width = features.shape[1], count = part.size();
  const Index* query = episodes.query.at(e, part.begin);
  const Index* next_support = episodes.support.at(min(e + 1, episodes.count() - 1));
  const Classes classes(episodes, e);
  const Matrix<float>&vectors = Cosine ? means : offsets, products(kDotRows, ways);
  const Buffer<float> vector_squares(ways);
  const Buffer<double> totals(count * ways), query_norms(Cosine ? count : 0), class_norms(Cosine ? ways : 0);

  for (Index first = 0; first < width; first += kPrototypeSpan) {
    const Index columns = means.columns = offsets.columns = min(kPrototypeSpan, width - first);
    class_means(features, episodes.support.at(e), classes, first, means);
    for (Index c = 0; c < ways; ++c) {
      for (Index d = 0; !Cosine && d < columns; d += kLanes<float>)
        store(offsets[c] + d, load(means[c] + d) - load(means[0] + d));
      vector_squares[c] = dot(vectors[c], vectors[c], columns);
      if constexpr (Cosine) class_norms[c] += vector_squares[c];
    }

    for (Index q = 0; q < count; q += kDotRows) {
      const float* rows[2 * kDotRows + 1];
      for (Index j = 0; j < 2 * kDotRows; ++j) rows[j] = features.at(query[min(q + j, count - 1)], first);
      rows[2 * kDotRows] = features.at(next_support[min(q / kDotRows, episodes.items() - 1)], first);
      float squares[kDotRows];
      // The first prototype's offset is zero, and is skipped.
      dot_rows<!Cosine>(rows, means[0], {vectors[0], ways, vectors.stride, 1}, columns, !Cosine, squares, products);
      for (Index j = 0; j < min<Index>(kDotRows, count - q); ++j) {
        if constexpr (Cosine) query_norms[q + j] += squares[j];
        for (Index c = 0; c < ways; ++c) {
          const double terms = double(squares[j]) + vector_squares[c], expanded = terms - 2 * products[j][c];
          const bool sound = expanded * kCancellationLimit > terms;
          totals[(q + j) * ways + c] += Cosine  ? products[j][c]
                                        : sound ? expanded
                                                : squared_distance(rows[j], means[c], columns);
        }
      }
    }
  }

  const auto take_roots = [](const Buffer<double>& squares) {
    for (Index i = 0; i < squares.size(); ++i) squares[i] = max<double>(kNormFloor, __builtin_sqrt(squares[i]));
  };
  take_roots(query_norms), take_roots(class_norms);
  for (Index q = 0; q < count; ++q)
    for (Index c = 0; c < ways; ++c)
      *logits.at(e, part.begin + q, c) = totals[q * ways + c] / (Cosine ? query_norms[q] * class_norms[c] : -1);
  if (!Cosine || !norms.shape[0]) return;
  for (Index q = 0; q < count; ++q) *norms.at(e, part.begin + q) = query_norms[q];
  if (part.begin == 0)
    for (Index c = 0; c < ways; ++c) *norms.at(e, episodes.queries() + c) = class_norms[c];
}

void prototype_logits(Pool pool, In<2> features, Episodes episodes, bool cosine, Out<3> logits, Out<2> norms) {
  const Index count = episodes.count(), queries = episodes.queries();
  require_episodes(episodes, features.shape[0]);
  require_shape("logits", logits, {count, queries, episodes.ways});
  if (norms.shape[0]) require_shape("norms", norms, {count, queries + episodes.ways});
  if (!queries) return;
  // Every piece averages the support again, so none is made smaller than 16 queries.
  const Index pieces = max(pieces_for(pool.threads, count, queries / 16), ceil_div(queries, 1024));
  const Index runs = min(count, Index{16} * pool.threads);  // of episodes, each of which fetches the next one's support
  const auto score = cosine ? score_prototypes<true> : score_prototypes<false>;
  parallel_for(pool, runs * pieces, [&](Index task) {
    const Range run(count, task / pieces, runs), part(queries, task % pieces, pieces);
    Matrix<float> means(episodes.ways, min(features.shape[1], kPrototypeSpan)), offsets(means.rows, means.columns);
    for (Index e = run.begin; e < run.end; ++e) score(features, episodes, e, part, means, offsets, logits, norms);
  });
}

// With u = z/|z| and v = P/|P|, a cosine moves z by (v - cos u)/|z| and P by (u - cos v)/|P|. A negative squared
// distance moves them by 2(P - z) and 2(z - P), which is the same form with every norm and cos set to 1.
// A task owns some columns of all rows, so rows that repeat are never written by two threads.
void prototype_logits_backward(Pool pool, In<3> grad, In<2> features, Episodes episodes, bool cosine, In<3> logits,
                               In<2> norms, Out<2> gradient) {
  const Index ways = episodes.ways, queries = episodes.queries(), width = features.shape[1];
  require_episodes(episodes, features.shape[0]);
  require_shape("grad", grad, {episodes.count(), queries, ways});
  require_shape("gradient", gradient, features.shape);
  if (cosine) require_shape("logits", logits, grad.shape);
  if (cosine) require_shape("norms", norms, {episodes.count(), queries + ways});
  if (!queries || !width) return;

  const Index span = min(kPrototypeSpan, round_up(ceil_div(width, pool.threads), 4 * kCacheLineFloats));
  parallel_for(pool, ceil_div(width, span), [&](Index task) {
    const Index first = task * span, columns = min(span, width - first);
    const Matrix<float> means(ways, columns);
    for (Index e = 0; e < episodes.count(); ++e) {
      const Classes classes(episodes, e);
      const Matrix<float> of_means(ways, columns);
      class_means(features, episodes.support.at(e), classes, first, means);
      for (Index q = 0; q < queries; ++q) {
        const Index row = *episodes.query.at(e, q);
        const float* z = features.at(row, first);
        float* of_z = gradient.at(row, first);
        for (Index c = 0; c < ways; ++c) {
          const float z_norm = cosine ? *norms.at(e, q) : 1, p_norm = cosine ? *norms.at(e, queries + c) : 1;
          const float g = *grad.at(e, q, c) * (cosine ? 1 : 2), cos = cosine ? *logits.at(e, q, c) : 1;
          // A norm at its floor is a constant.
          const float z_cos = z_norm > kNormFloor ? cos : 0, p_cos = p_norm > kNormFloor ? cos : 0;
          const float z_scale = 1 / z_norm, p_scale = 1 / p_norm;
          across<float>(columns, [=, p = means[c], of_p = of_means[c]](Index d, auto lanes) {
            const Floats u = load(z + d, lanes) * z_scale, v = load(p + d) * p_scale;
            store(of_z + d, load(of_z + d, lanes) + g * z_scale * (v - z_cos * u), lanes);
            store(of_p + d, load(of_p + d) + g * p_scale * (u - p_cos * v));
          });
        }
      }
      for (Index i = 0; i < episodes.items(); ++i) {
        const Index c = *episodes.labels.at(e, i);
        add_scaled(gradient.at(*episodes.support.at(e, i), first), 1.f / classes.shots(c), of_means[c], columns);
      }
    }
  });
}

}  // namespace
}  // namespace fsl
