// Multinomial logistic regression by Newton's method with conjugate gradients, as in fsl_fast/ops/logistic_logits.py.
#pragma once

#include "cpu/linear_head.h"

namespace fsl {
namespace {

// Weights are [ways,R], and the last of the R coordinates is the unpenalised bias.
class LogisticSolver {
 public:
  // `z [S,R]` are the support's coordinates, ending in 1.
  LogisticSolver(const Matrix<double>& z, const Index* labels, Index ways, double c)
      : z_(z),
        z_transposed_(transposed(z)),
        labels_(labels),
        ways_(ways),
        bias_(z.columns - 1),
        c_(c),
        p_(ways, z.rows) {}

  Matrix<double> minimise() const {
    Matrix<double> w = zeros();
    double loss = evaluate(w);
    for (int step = 0; step < kNewtonSteps; ++step) {
      if (loss != loss) return sum(w, loss, w);
      const Matrix<double> descent = negative_gradient(w), direction = newton_direction(descent, loss);
      const double promise = inner(descent, direction), ceiling = loss + 1e-14 * (loss + c_ * z_.rows);  // its rounding
      if (!(promise > kTolerance * loss)) return sum(w, 1, direction);
      double length = 1;
      for (int halvings = 0; halvings < kHalvings; ++halvings, length /= 2)
        if ((loss = evaluate(sum(w, length, direction))) < ceiling - 1e-4 * length * promise) break;
      add(w, length, direction);
    }
    give_up("Logistic regression did not converge. Normalise the features, or lower c.");
  }

 private:
  // A step that promises less than this share of the objective is the last. Convergence is superlinear by then.
  static constexpr double kTolerance = 1e-15;
  static constexpr int kNewtonSteps = 200, kConjugateSteps = 500, kHalvings = 50;

  Matrix<double> zeros() const { return {ways_, z_.columns}; }

  // The padding is zero, so a whole matrix can be taken as one row.
  static double inner(const Matrix<double>& a, const Matrix<double>& b) { return dot(a[0], b[0], a.rows * a.stride); }
  static void add(const Matrix<double>& a, double factor, const Matrix<double>& b) {
    add_scaled(a[0], factor, b[0], a.rows * a.stride);
  }
  Matrix<double> sum(const Matrix<double>& a, double factor, const Matrix<double>& b) const {
    Matrix<double> result = zeros();
    add(result, 1, a), add(result, factor, b);
    return result;
  }

  // The objective at w. Leaves the support's probabilities in p_.
  double evaluate(const Matrix<double>& w) const {
    multiply(w, z_transposed_, p_);
    double squares = 0, cross_entropy = 0;
    for (Index c = 0; c < ways_; ++c) squares += dot(w[c], w[c], bias_);
    for (Index i = 0; i < z_.rows; ++i) {
      const double right = p_[labels_[i]][i];
      for (Index c = 0; c < ways_; ++c) p_[c][i] -= right;  // else a tiny loss would be a difference of large logits
      cross_entropy += softmax_column(p_, i);
    }
    return squares / 2 + c_ * cross_entropy;
  }

  // sign * (the penalty's gradient at w) + residuals z, less its mean over the classes: a shift common to all of them
  // is free, and would drift.
  Matrix<double> pull_back(double sign, const Matrix<double>& w, const Matrix<double>& residuals) const {
    Matrix<double> full = product(residuals, z_);
    const Buffer<double> mean(full.columns);
    for (Index c = 0; c < ways_; ++c) {
      add_scaled(full[c], sign, w[c], bias_);
      add_scaled(mean.data(), 1.0 / ways_, full[c], full.columns);
    }
    for (Index c = 0; c < ways_; ++c) add_scaled(full[c], -1.0, mean.data(), full.columns);
    return full;
  }

  Matrix<double> negative_gradient(const Matrix<double>& w) const {
    const Matrix<double> residuals(ways_, z_.rows);
    // The right class gets the sum of the others' probabilities, since 1 - p would cancel.
    for (Index c = 0; c < ways_; ++c)
      for (Index i = 0; i < z_.rows; ++i)
        if (c != labels_[i]) residuals[c][i] = -c_ * p_[c][i], residuals[labels_[i]][i] += c_ * p_[c][i];
    return pull_back(-1, w, residuals);
  }

  Matrix<double> hessian_times(const Matrix<double>& v) const {
    const Matrix<double> change = product(v, z_transposed_);
    const Buffer<double> expected(z_.rows);
    for (Index c = 0; c < ways_; ++c)
      for (Index i = 0; i < z_.rows; ++i) expected[i] += p_[c][i] * change[c][i];
    for (Index c = 0; c < ways_; ++c)
      for (Index i = 0; i < z_.rows; ++i) change[c][i] = c_ * p_[c][i] * (change[c][i] - expected[i]);
    return pull_back(1, v, change);
  }

  // One over the Hessian's diagonal, averaged over the classes so that it brings back no common shift.
  Buffer<double> preconditioner() const {
    Buffer<double> diagonal(z_.columns);
    for (Index i = 0; i < z_.rows; ++i) {
      double curvature = 0;
      for (Index c = 0; c < ways_; ++c) curvature += p_[c][i] * (1 - p_[c][i]);
      for (Index j = 0; j < z_.columns; ++j) diagonal[j] += curvature * z_[i][j] * z_[i][j];
    }
    for (Index j = 0; j < z_.columns; ++j) diagonal[j] = 1 / max(1e-300, (j != bias_) + c_ / ways_ * diagonal[j]);
    return diagonal;
  }

  // Solves Hessian x = descent, more exactly as the gradient becomes small beside the loss.
  Matrix<double> newton_direction(const Matrix<double>& descent, double loss) const {
    const Buffer<double> scales = preconditioner();
    Matrix<double> x = zeros(), direction = zeros();
    const Matrix<double> residual = sum(x, 1, descent), scaled = zeros();
    double size = 1, goal = 0;
    for (int step = 0; step < kConjugateSteps; ++step) {
      for (Index c = 0; c < ways_; ++c)
        for (Index j = 0; j < z_.columns; ++j) scaled[c][j] = residual[c][j] * scales[j];
      const double before = size;
      size = inner(residual, scaled);
      if (step == 0) goal = size * min(1e-2, max(1e-8, size / loss));
      if (!(size > goal)) break;
      direction = sum(scaled, size / before, direction);
      const Matrix<double> image = hessian_times(direction);
      const double curvature = inner(direction, image);
      if (!(curvature > 0)) break;
      add(x, size / curvature, direction), add(residual, -size / curvature, image);
    }
    return x;
  }

  const Matrix<double>& z_;
  const Matrix<double> z_transposed_;
  const Index* const labels_;
  const Index ways_, bias_;
  const double c_;
  const Matrix<double> p_;  // [ways,S]
};

void logistic_logits(Pool pool, In<2> features, Episodes episodes, double c, Out<3> logits) {
  require(c > 0, "c must be positive");
  for_each_episode(pool, features, episodes, logits, [&](Index e) {
    const CentredSupport support(features, episodes, e);
    const Span span(support.rows);
    const Matrix<double> z = span.coordinates(0, episodes.items(), 1);
    const Matrix<double> w = LogisticSolver(z, episodes.labels.at(e), episodes.ways, c).minimise();
    score_queries(support.reading, episodes, e, span.lift(w), column_of(w, span.rank()), logits);
  });
}

}  // namespace
}  // namespace fsl
