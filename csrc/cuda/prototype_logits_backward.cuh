// The gradient of the prototype scores. Columns do not meet in it, so a thread takes one column of one episode.
//
// With z a query, P a mean and g the gradient of their score l, z receives g times 2 (P - z) or, for the cosine,
// (P / |P| - l z / |z|) / |z|. P receives the same with the two exchanged, and shares it among its support.
#pragma once

#include "cuda/prototype_logits.cuh"

namespace fsl {

struct PrototypeBackwardJob {
  static constexpr int kThreads = 64;
  View<const float, 3> grad;
  Bank bank;
  Episodes episodes;
  bool cosine;
  View<const float, 3> logits;
  View<const float, 2> norms;
  View<float, 2> gradient;

  // A norm at its floor is a constant.
  __device__ static float cosine_slope(float own, float own_norm, float other, float other_norm, float logit) {
    return (other / other_norm - (own_norm > kNormFloor ? logit * own / own_norm : 0)) / own_norm;
  }

  // Atomic, since a row may be in several episodes.
  __device__ void add(Index row, Index column, float value) const {
    atomicAdd(gradient.at(clamped(row, bank.rows), column), value);
  }

  __device__ void pull_back(Index e, Index first_class, Index column) const {
    float means[kClasses] = {}, shots[kClasses] = {}, pulls[kClasses] = {};
#pragma unroll 4
    for (Index i = 0; i < episodes.items(); ++i) {
      const Index label = __ldg(episodes.labels.at(e, i)) - first_class;
      const float x = bank.at(bank.start_of(__ldg(episodes.support.at(e, i))), column);
#pragma unroll
      for (int c = 0; c < kClasses; ++c)
        if (c == label) means[c] += x, ++shots[c];
    }
#pragma unroll
    for (int c = 0; c < kClasses; ++c) means[c] /= shots[c];

    for (Index q = 0; q < episodes.queries(); ++q) {
      const Index row = __ldg(episodes.query.at(e, q));
      const float z = bank.at(bank.start_of(row), column);
      float pull = 0;
#pragma unroll
      for (int c = 0; c < kClasses; ++c) {
        if (first_class + c >= episodes.ways) continue;
        float on_query = 2 * (means[c] - z), on_mean = -on_query;
        if (cosine) {
          const float logit = *logits.at(e, q, first_class + c), query_norm = *norms.at(e, q);
          const float mean_norm = *norms.at(e, episodes.queries() + first_class + c);
          on_query = cosine_slope(z, query_norm, means[c], mean_norm, logit);
          on_mean = cosine_slope(means[c], mean_norm, z, query_norm, logit);
        }
        const float g = __ldg(grad.at(e, q, first_class + c));
        pull += g * on_query, pulls[c] += g * on_mean;
      }
      add(row, column, pull);
    }

    for (Index i = 0; i < episodes.items(); ++i) {
      const Index label = __ldg(episodes.labels.at(e, i)) - first_class;
#pragma unroll
      for (int c = 0; c < kClasses; ++c)
        if (c == label) add(__ldg(episodes.support.at(e, i)), column, pulls[c] / shots[c]);
    }
  }

  __device__ void operator()() const {
    const Index pieces = blocks_for(bank.width, kThreads), column = blockIdx.x % pieces * kThreads + threadIdx.x;
    if (column >= bank.width) return;
    for (Index first = 0; first < episodes.ways; first += kClasses) pull_back(blockIdx.x / pieces, first, column);
  }
};

// `logits` and `norms` are the forward pass's, and are read for the cosine only. `gradient` starts at zero.
inline void prototype_logits_backward(Context& context, View<const float, 3> grad, Bank bank, Episodes episodes,
                                      bool cosine, View<const float, 3> logits, View<const float, 2> norms,
                                      View<float, 2> gradient) {
  require_scores(bank, episodes, grad.shape);
  require_shape("logits", logits, grad.shape);
  require_shape("norms", norms, {episodes.count(), episodes.queries() + episodes.ways});
  require_shape("gradient", gradient, {bank.rows, bank.width});
  launch(context, episodes.count() * blocks_for(bank.width, PrototypeBackwardJob::kThreads), 0,
         PrototypeBackwardJob{grad, bank, episodes, cosine, logits, norms, gradient});
}

}  // namespace fsl
