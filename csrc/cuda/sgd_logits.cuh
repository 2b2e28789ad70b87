// The SGD heads of Baseline and Baseline++, as in fsl_fast/ops/sgd_logits.py. No step leaves the span of the support
// and the starting weights, so all steps are taken there, in three phases each.
#pragma once

#include "cuda/span.cuh"
#include "draws.h"

namespace fsl {

// The head has one row a class: its weights, then its bias or, in a cosine head, its gain.
class SgdSolver {
 public:
  static constexpr int kThreads = 128;

  struct Problem : HeadProblem {
    View<const Index, 1> seeds;
    View<const double, 3> start;  // these two have no rows where the seeds are to draw them
    View<const Index, 3> order;
    bool cosine;
    Index epochs, batch;
    double lr, momentum, dampening, weight_decay;
  };

  FSL_INLINE SgdSolver(const Problem& problem, Arena& arena)
      : problem_(problem),
        ways_(problem.episodes.ways),
        items_(problem.episodes.items()),
        dots_(arena.take(ways_, lesser(problem.batch, items_))),
        errors_(arena.take(ways_, dots_.columns)),
        gains_(arena.take(1, ways_)),
        inverse_norms_(arena.take(1, ways_)),
        visits_(arena.take(1, items_)),
        head_(arena.take(ways_, lesser(items_ + ways_, problem.bank.width) + 1)),
        velocity_(arena.take(ways_, head_.columns)),
        span_(arena, items_ + ways_, problem.bank.width),
        first_places_(arena.take(1, ways_)),
        scales_(arena.take(1, items_ + problem.episodes.queries())),
        weight_(arena.take(ways_, problem.bank.width)) {}

  __device__ void solve(Index e) const {
    const Index* labels = problem_.episodes.labels.at(e);
    const int width = weight_.columns;
    each(ways_, [&](int c) {
      int place = 0;
      while (place < items_ && labels[place] != c) ++place;
      first_places_[c] = place;
    });
    measure_inputs(e);
    const auto read = [&](int i, int d) {
      return i < items_ ? problem_.support(e, i, d) * scales_[i] : start(e, i - items_, d);
    };
    span_.measure(read, problem_.cosine ? 0 : 1);
    fill(head_, [&](int c, int j) {
      if (j < last()) return span_.z(items_ + c, j);
      return problem_.cosine ? norm(span_.z, items_ + c) : start(e, c, width);
    });

    for (Index epoch = 0; epoch < problem_.epochs; ++epoch) {
      shuffle(e, epoch);
      for (int first = 0; first < items_; first += dots_.columns)
        step(labels, first, lesser(dots_.columns, items_ - first), epoch == 0 && first == 0);
    }

    each(ways_, [&](int c) { gains_[c] = problem_.cosine ? cosine_scale() * head_(c, last()) / norm(head_, c) : 1; });
    span_.lift(head_, read, weight_);
    problem_.score(e, weight_, [&](int q, int c, double dot) {
      return problem_.cosine ? gains_[c] * dot * scales_[items_ + q] : dot + head_(c, last());
    });
  }

 private:
  __device__ int last() const { return span_.rank(); }
  __device__ double cosine_scale() const { return ways_ <= 200 ? 2 : 10; }

  __device__ double norm(const Matrix& matrix, int row) const {
    return sqrt(series(last(), [&](int j) { return matrix(row, j) * matrix(row, j); }));
  }

  __device__ double start(Index e, int c, int d) const {
    if (problem_.start.shape[0]) return *problem_.start.at(e, c, d);
    return Stream::of_class(*problem_.seeds.at(e), Index(first_places_[c])).uniform(d) * rsqrt(double(weight_.columns));
  }

  // The factor of each support item and then of each query: a cosine head reads x / (|x| + 1e-5).
  __device__ void measure_inputs(Index e) const {
    const auto square = [&](int, int i, int d) {
      const double x = i < items_ ? problem_.support(e, i, d) : problem_.query(e, i - items_, d);
      return x * x;
    };
    if (!problem_.cosine) return fill(scales_, [](int, int) { return 1; });
    sums(1, scales_.columns, weight_.columns, square, [&](int, int i, double s) { scales_[i] = 1 / (sqrt(s) + 1e-5); });
  }

  // The keys are distinct, so counting the smaller ones sorts them.
  __device__ void shuffle(Index e, Index epoch) const {
    if (problem_.order.shape[0])
      return fill(visits_, [&](int, int i) { return clamped(*problem_.order.at(e, epoch, i), items_); });
    const Stream stream = Stream::of_epoch(*problem_.seeds.at(e), epoch);
    sums(
        1, items_, items_, [&](int, int i, int j) { return stream.bits(j) < stream.bits(i); },
        [&](int, int i, double smaller) { visits_[int(smaller)] = i; });
  }

  __device__ void step(const Index* labels, int first, int count, bool is_first_step) const {
    const bool cosine = problem_.cosine;
    const auto place = [&](int i) { return int(visits_[first + i]); };
    // A cosine head's own squared norms are found as one more input.
    sums(
        ways_, count + cosine, head_.columns - cosine,
        [&](int c, int i, int j) { return head_(c, j) * (i < count ? span_.z(place(i), j) : head_(c, j)); },
        [&](int c, int i, double dot) {
          if (i < count) {
            dots_(c, i) = dot;
          } else {
            inverse_norms_[c] = rsqrt(dot);
            gains_[c] = cosine_scale() * head_(c, last()) * inverse_norms_[c];
          }
        });
    each(count, [&](int i) {
      for (int c = 0; c < ways_; ++c) errors_(c, i) = cosine ? gains_[c] * dots_(c, i) : dots_(c, i);
      softmax(errors_, 0, ways_, i);
      errors_(clamped(labels[place(i)], ways_), i) -= 1;
    });

    const double share = 1.0 / count;
    const bool undamped = is_first_step || problem_.momentum == 0;
    each(ways_, head_.columns, [&](int c, int j) {
      double slope = series(count, [&](int i) { return errors_(c, i) * span_.z(place(i), j); });
      if (cosine) {  // from the gradient of the folded weights to those of the direction and the gain
        const double along = series(count, [&](int i) { return errors_(c, i) * dots_(c, i); }) * inverse_norms_[c];
        slope = j == last() ? cosine_scale() * along : gains_[c] * (slope - along * inverse_norms_[c] * head_(c, j));
      }
      slope = share * slope + problem_.weight_decay * head_(c, j);
      velocity_(c, j) = undamped ? slope : problem_.momentum * velocity_(c, j) + (1 - problem_.dampening) * slope;
      head_(c, j) -= problem_.lr * velocity_(c, j);
    });
  }

  const Problem& problem_;
  const int ways_, items_;
  const Matrix dots_, errors_, gains_, inverse_norms_, visits_, head_, velocity_;
  const Span span_;
  const Matrix first_places_, scales_, weight_;
};

inline void sgd_logits(Context& context, Bank bank, Episodes episodes, View<const Index, 1> seeds,
                       View<const double, 3> start, View<const Index, 3> order, bool cosine, Index epochs, Index batch,
                       double lr, double momentum, double dampening, double weight_decay, View<float, 3> logits) {
  require_scores(bank, episodes, logits.shape);
  require(batch > 0, "batch must be positive");
  require_shape("seeds", seeds, {episodes.count()});
  if (start.shape[0]) require_shape("start", start, {episodes.count(), episodes.ways, bank.width + 1});
  if (order.shape[0]) require_shape("order", order, {episodes.count(), epochs, episodes.items()});
  const SgdSolver::Problem problem{
      {bank, episodes, logits}, seeds, start, order, cosine, epochs, batch, lr, momentum, dampening, weight_decay};
  solve_episodes<SgdSolver>(context, problem, episodes.count());
}

}  // namespace fsl
