// A thread takes one episode through all of Adam's steps, with its points in the second cache. They are kept both ways
// round, so that neither product of a step sums across lanes.
#pragma once

#include "cpu/classes.h"
#include "cpu/elementary.h"
#include "cpu/row_products.h"

namespace fsl {
namespace {

struct TimLoss {
  float temperature, labelled, marginal, conditional, alpha;
  bool cosine;

  // Of Tsallis's entropy, or at 1 of Shannon's, up to a constant.
  FSL_INLINE Floats entropy_slope(Floats p) const {
    const Floats log = logarithm(p + 1e-12f);
    return alpha == 1 ? -log : exponential((alpha - 1) * log) * (alpha / (1 - alpha));
  }
};

class TimEpisode {
 public:
  TimEpisode(In<2> features, const Episodes& episodes, Index e, TimLoss loss)
      : loss_(loss),
        ways_(episodes.ways),
        size_(episodes.items()),
        count_(size_ + episodes.queries()),
        width_(features.shape[1]),
        points_(count_, width_),
        channels_(width_, count_),
        prototypes_(ways_, width_),
        pull_(ways_, width_),
        mean_(ways_, width_),
        square_(ways_, width_),
        scores_(ways_, count_),
        slopes_(ways_, count_),
        members_(ways_, count_),
        shares_(2, count_),
        point_rows_(count_),
        channel_rows_(width_),
        squares_(ways_) {
    const Classes classes(episodes, e);
    for (Index i = 0; i < count_; ++i) {
      const float* x = features.at(i < size_ ? *episodes.support.at(e, i) : *episodes.query.at(e, i - size_));
      const float norm = max(kNormFloor, __builtin_sqrtf(dot(x, x, width_)));
      for (Index d = 0; d < width_; ++d) channels_[d][i] = points_[i][d] = x[d] / norm;
      point_rows_[i] = points_[i];
      shares_[i >= size_][i] = 1.f / (i < size_ ? size_ : count_ - size_);
      if (i >= size_) continue;
      const Index label = *episodes.labels.at(e, i);
      members_[label][i] = 1;
      add_scaled(prototypes_[label], 1.f / classes.shots(label), points_[i], width_);
    }
    for (Index d = 0; d < width_; ++d) channel_rows_[d] = channels_[d];
  }

  void descend(Index steps, double lr) {
    double first_decay = 1, second_decay = 1;
    for (Index step = 0; step < steps; ++step) {
      score(), soften(), differentiate();
      weighted_sums<false>({scores_[0], ways_, scores_.stride, 1}, point_rows_.data(), count_, nullptr, padded(width_),
                           pull_[0], pull_.stride);
      first_decay *= 0.9, second_decay *= 0.999;
      const double root = __builtin_sqrt(1 - second_decay);
      for (Index c = 0; c < ways_; ++c) move(c, lr * root / (1 - first_decay), 1e-8 * root);
    }
  }

  void write(Index e, Out<3> logits) {
    score();
    for (Index i = size_; i < count_; ++i)
      for (Index c = 0; c < ways_; ++c) *logits.at(e, i - size_, c) = scores_[c][i];
  }

 private:
  static Index padded(Index n) { return round_up(n, kLanes<float>); }

  template <class Body>
  FSL_INLINE void across_points(Body body) const {
    for (Index i = 0; i < count_; i += kLanes<float>) body(i);
  }

  void score() {
    weighted_sums<false>({prototypes_[0], ways_, prototypes_.stride, 1}, channel_rows_.data(), width_, nullptr,
                         padded(count_), scores_[0], scores_.stride);
    for (Index c = 0; c < ways_; ++c) {
      const float square = squares_[c] = dot(prototypes_[c], prototypes_[c], padded(width_));
      const float factor = loss_.temperature / (loss_.cosine ? max(kNormFloor, __builtin_sqrtf(square)) : 1);
      const float offset = loss_.cosine ? 0 : square / 2;
      across_points([&](Index i) { store(scores_[c] + i, factor * (load(scores_[c] + i) - offset)); });
    }
  }

  // From the logits to their softmax.
  void soften() {
    across_points([&](Index i) {
      Floats top = load(scores_[0] + i), total = {};
      for (Index c = 1; c < ways_; ++c) top = max(top, load(scores_[c] + i));
      for (Index c = 0; c < ways_; ++c) {
        const Floats power = exponential(load(scores_[c] + i) - top);
        store(scores_[c] + i, power), total += power;
      }
      const Floats factor = 1 / total;
      for (Index c = 0; c < ways_; ++c) store(scores_[c] + i, load(scores_[c] + i) * factor);
    });
  }

  // From the softmax to the loss's gradient in the products.
  void differentiate() {
    const TimLoss loss = loss_;
    for (Index c = 0; c < ways_; ++c) {
      const Floats overall = loss.marginal * loss.entropy_slope(Floats{} + dot(scores_[c], shares_[1], padded(count_)));
      across_points([&](Index i) {
        store(slopes_[c] + i, loss.conditional * loss.entropy_slope(load(scores_[c] + i)) - overall);
      });
    }
    across_points([&](Index i) {
      const Floats known = loss.temperature * loss.labelled * load(shares_[0] + i);
      const Floats unknown = loss.temperature * load(shares_[1] + i);
      Floats mean = {};
      for (Index c = 0; c < ways_; ++c) mean += load(slopes_[c] + i) * load(scores_[c] + i);
      for (Index c = 0; c < ways_; ++c) {
        const Floats p = load(scores_[c] + i);
        store(scores_[c] + i, known * (p - load(members_[c] + i)) + unknown * p * (load(slopes_[c] + i) - mean));
      }
    });
  }

  // Adam's step for one prototype.
  void move(Index c, float rate, float eps) {
    float *const prototype = prototypes_[c], *const pull = pull_[c], *const mean = mean_[c], *const square = square_[c];
    const float length = max(1e-12f, squares_[c]), factor = loss_.cosine ? 1 / __builtin_sqrtf(length) : 1;
    const float along = loss_.cosine
                            ? dot(pull, prototype, padded(width_)) / length
                            : sum_across<float>(padded(count_), [&](Index i, auto) { return load(scores_[c] + i); });
    for (Index d = 0, end = width_; d < end; d += kLanes<float>) {
      const Floats gradient = (load(pull + d) - along * load(prototype + d)) * factor;
      const Floats m = load(mean + d) + 0.1f * (gradient - load(mean + d));
      const Floats s = load(square + d) + 0.001f * (gradient * gradient - load(square + d));
      store(mean + d, m), store(square + d, s);
      store(prototype + d, load(prototype + d) - rate * m / (square_root(s) + eps));
    }
  }

  const TimLoss loss_;
  const Index ways_, size_, count_, width_;
  const Matrix<float> points_, channels_, prototypes_, pull_, mean_, square_, scores_, slopes_, members_;
  const Matrix<float> shares_;  // of each point in the support's mean, and in the queries'
  const Buffer<const float*> point_rows_, channel_rows_;
  const Buffer<float> squares_;  // of the prototypes' lengths
};

void tim_logits(Pool pool, In<2> features, Episodes episodes, Index steps, double lr, double temperature,
                double labelled, double marginal, double conditional, double alpha, bool cosine, Out<3> logits) {
  require_episodes(episodes, features.shape[0]);
  require_rounds("steps", steps);
  require_shape("logits", logits, {episodes.count(), episodes.queries(), episodes.ways});
  if (!episodes.queries()) return;
  const TimLoss loss{float(temperature), float(labelled), float(marginal), float(conditional), float(alpha), cosine};
  parallel_for(pool, episodes.count(), [&](Index e) {
    TimEpisode episode(features, episodes, e, loss);
    episode.descend(steps, lr);
    episode.write(e, logits);
  });
}

}  // namespace
}  // namespace fsl
