// Multinomial logistic regression by Newton's method with conjugate gradients, as in fsl_fast/ops/logistic_logits.py.
#pragma once

#include "cuda/span.cuh"

namespace fsl {

// Weights are [ways,rank+1], and their last column is the unpenalised bias.
class LogisticSolver {
 public:
  static constexpr int kThreads = 128;

  struct Problem : HeadProblem {
    double c;
  };

  FSL_INLINE LogisticSolver(const Problem& problem, Arena& arena)
      : problem_(problem),
        ways_(problem.episodes.ways),
        items_(problem.episodes.items()),
        span_(arena, items_, problem.bank.width),
        p_(arena.take(ways_, items_)),
        pulls_(arena.take(ways_, items_)),
        scales_(arena.take(1, span_.z.columns)),
        search_(weights(arena)),
        image_(weights(arena)),
        residual_(weights(arena)),
        step_(weights(arena)),
        descent_(weights(arena)),
        w_(weights(arena)),
        mean_(arena.take(1, problem.bank.width)),
        weight_(arena.take(ways_, problem.bank.width)) {}

  __device__ void solve(Index e) const {
    // With an unpenalised bias, centring changes no score, and it improves the conditioning.
    fill(mean_, [&](int, int d) { return series(items_, [&](int i) { return problem_.support(e, i, d); }) / items_; });
    const auto centred = [&](int i, int d) { return problem_.support(e, i, d) - mean_[d]; };
    span_.measure(centred, 1);
    const bool converged = minimise(problem_.episodes.labels.at(e));
    span_.lift(w_, centred, weight_);
    sums(
        ways_, 1, weight_.columns, [&](int c, int, int d) { return weight_(c, d) * mean_[d]; },
        [&](int c, int, double shift) { w_(c, bias()) -= shift; });
    // Raising an error would mean waiting for the GPU.
    problem_.score(e, weight_, [&](int, int c, double dot) { return converged ? dot + w_(c, bias()) : NAN; });
  }

 private:
  // A step that promises less than this share of the objective is the last. Convergence is superlinear by then.
  static constexpr double kTolerance = 1e-10;
  static constexpr int kNewtonSteps = 200, kConjugateSteps = 500, kHalvings = 30;

  FSL_INLINE Matrix weights(Arena& arena) const { return arena.take(ways_, span_.z.columns); }
  __device__ int bias() const { return span_.rank(); }

  __device__ double inner(const Matrix& a, const Matrix& b) const {
    return total(a.rows, a.columns, [&](int c, int j) { return a(c, j) * b(c, j); });
  }

  __device__ bool minimise(const Index* labels) const {
    fill(w_, [](int, int) { return 0; });
    double loss = evaluate(w_, labels);
    for (int newton = 0; newton < kNewtonSteps && loss == loss; ++newton) {
      fill(pulls_, [&](int c, int i) { return (labels[i] == c) - p_(c, i); });
      pull_back(-1, w_, descent_);
      find_step(loss);
      const double promise = inner(descent_, step_), before = loss;
      const bool last = !(promise > kTolerance * loss);
      double length = 1;
      for (int halvings = 0;; length /= 2) {
        fill(image_, [&](int c, int j) { return w_(c, j) + length * step_(c, j); });
        if (last || (loss = evaluate(image_, labels)) < before - 1e-4 * length * promise) break;
        if (++halvings == kHalvings) return true;  // no step helps: the rest is rounding
      }
      fill(w_, image_);
      if (last) return true;
    }
    return false;
  }

  __device__ void apply(const Matrix& w, const Matrix& logits) const {
    sums(
        ways_, items_, w.columns, [&](int c, int i, int j) { return w(c, j) * span_.z(i, j); },
        [&](int c, int i, double dot) { logits(c, i) = dot; });
  }

  // The objective at w. Leaves the support's probabilities in p_.
  __device__ double evaluate(const Matrix& w, const Index* labels) const {
    apply(w, p_);
    const double cross_entropy = total(1, items_, [&](int, int i) {
      const double right = p_(clamped(labels[i], ways_), i);
      for (int c = 0; c < ways_; ++c) p_(c, i) -= right;  // else a tiny loss would be a difference of large logits
      return softmax(p_, 0, ways_, i);
    });
    return total(ways_, bias(), [&](int c, int j) { return w(c, j) * w(c, j); }) / 2 + problem_.c * cross_entropy;
  }

  // sign * (the penalty's gradient at w) + c * pulls z, less its mean over the classes: a shift common to all of them
  // is free, and would drift.
  __device__ void pull_back(double sign, const Matrix& w, const Matrix& result) const {
    fill(result, [&](int c, int j) {
      const double pull = series(items_, [&](int i) { return pulls_(c, i) * span_.z(i, j); });
      return (j == bias() ? 0 : sign * w(c, j)) + problem_.c * pull;
    });
    each(result.columns, [&](int j) {
      const double mean = series(ways_, [&](int c) { return result(c, j); }) / ways_;
      for (int c = 0; c < ways_; ++c) result(c, j) -= mean;
    });
  }

  __device__ void hessian_times(const Matrix& v, const Matrix& result) const {
    apply(v, pulls_);
    each(items_, [&](int i) {
      const double expected = series(ways_, [&](int c) { return p_(c, i) * pulls_(c, i); });
      for (int c = 0; c < ways_; ++c) pulls_(c, i) = p_(c, i) * (pulls_(c, i) - expected);
    });
    pull_back(1, v, result);
  }

  // One over the Hessian's diagonal, averaged over the classes so that it brings back no common shift.
  __device__ void precondition() const {
    each(items_, [&](int i) { pulls_[i] = series(ways_, [&](int c) { return p_(c, i) * (1 - p_(c, i)); }) / ways_; });
    fill(scales_, [&](int, int j) {
      const double curvature = series(items_, [&](int i) { return pulls_[i] * span_.z(i, j) * span_.z(i, j); });
      return 1 / at_least(1e-300, (j != bias()) + problem_.c * curvature);
    });
  }

  // Solves Hessian step = descent, more exactly as the gradient becomes small beside the loss.
  __device__ void find_step(double loss) const {
    precondition();
    each(ways_, w_.columns, [&](int c, int j) { residual_(c, j) = descent_(c, j), step_(c, j) = search_(c, j) = 0; });
    double size = 1, goal = 0;
    for (int conjugate = 0; conjugate < kConjugateSteps; ++conjugate) {
      const double before = size;
      size = total(ways_, w_.columns, [&](int c, int j) { return residual_(c, j) * residual_(c, j) * scales_[j]; });
      if (conjugate == 0) goal = size * fmin(1e-2, fmax(1e-8, size / loss));
      if (!(size > goal)) return;
      const double kept = size / before;
      fill(search_, [&](int c, int j) { return residual_(c, j) * scales_[j] + kept * search_(c, j); });
      hessian_times(search_, image_);
      const double curvature = inner(search_, image_), length = size / curvature;
      if (!(curvature > 0)) return;
      each(ways_, w_.columns, [&](int c, int j) {
        step_(c, j) += length * search_(c, j);
        residual_(c, j) -= length * image_(c, j);
      });
    }
  }

  const Problem& problem_;
  const int ways_, items_;
  const Span span_;
  const Matrix p_, pulls_, scales_, search_, image_, residual_, step_, descent_, w_, mean_, weight_;
};

inline void logistic_logits(Context& context, Bank bank, Episodes episodes, double c, View<float, 3> logits) {
  require_scores(bank, episodes, logits.shape);
  require(c > 0, "c must be positive");
  solve_episodes<LogisticSolver>(context, {{bank, episodes, logits}, c}, episodes.count());
}

}  // namespace fsl
