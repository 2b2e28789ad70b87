// All passes of fsl_fast/ops/transduce.py over all branches. Every prototype is a weighted sum of n = ways + Q rows,
// the means of the classes' support and then the queries, so each branch's n x n Gram matrix is all that they need.
#pragma once

#include "cuda/block.cuh"

namespace fsl {

// Matrices of [B*ways,...] have the classes of one branch together.
class Transducer {
 public:
  static constexpr int kThreads = 512;

  struct Problem {
    View<const double, 4> gram, hidden;  // [E,B,n,n] and [E,B,n,H]
    View<const double, 2> shots;         // [E,ways]
    View<const float, 1> weight, bias;
    Index passes;
    View<float, 3> belief;
  };

  FSL_INLINE Transducer(const Problem& problem, Arena& arena)
      : problem_(problem),
        branches_(problem.gram.shape[1]),
        ways_(problem.shots.shape[1]),
        queries_(problem.belief.shape[1]),
        shares_(arena.take(ways_, ways_ + queries_)),
        masses_(arena.take(1, ways_)),
        class_terms_(arena.take(branches_ * ways_, 2)),
        query_factors_(arena.take(branches_, queries_)),
        class_hidden_(arena.take(branches_ * ways_, problem.weight.shape[0])),
        votes_(arena.take(branches_ * ways_, shares_.columns)) {}

  __device__ void solve(Index e) const {
    fill(query_factors_, [&](int b, int q) {
      return factor(*problem_.gram.at(e, b, ways_ + q, ways_ + q), problem_.hidden.at(e, b, ways_ + q));
    });
    fill(shares_, [&](int c, int i) { return i == c ? *problem_.shots.at(e, c) : 0; });
    for (Index pass = 0; pass < problem_.passes; ++pass) {
      vote(e);
      each(ways_, queries_, [&](int c, int q) {
        shares_(c, ways_ + q) = series(branches_, [&](int b) { return votes_(b * ways_ + c, ways_ + q); }) / branches_;
      });
    }
    each(queries_, ways_, [&](int q, int c) { *problem_.belief.at(e, q, c) = shares_(c, ways_ + q); });
  }

 private:
  // A row, of this squared norm and hidden vector, is compared as unit(row) / scale. Returns the row's factor in that.
  __device__ double factor(double square, const double* hidden) const {
    const auto term = [&](int h) { return *problem_.weight.at(h) * at_least(0, hidden[h]); };
    const double x = *problem_.bias.data + series(class_hidden_.columns, term);
    return rsqrt(at_least(1e-24, square)) / (at_least(0, x) + log1p(exp(-fabs(x))));
  }

  // Each prototype's mean of the n rows of its branch's matrix.
  __device__ void mix(const View<const double, 4>& rows, Index e, const Matrix& means) const {
    fill(means, [&](int k, int j) {
      const int c = k % ways_;
      const double* column = rows.at(e, k / ways_, 0, j);
      const auto term = [&](int i) { return shares_(c, i) * __ldg(column + i * rows.stride[2]); };
      return series(shares_.columns, term) / masses_[c];
    });
  }

  // Leaves each branch's probabilities in the queries' columns of votes_.
  __device__ void vote(Index e) const {
    sums(
        ways_, 1, shares_.columns, [&](int c, int, int i) { return shares_(c, i); },
        [&](int c, int, double mass) { masses_[c] = mass; });
    mix(problem_.gram, e, votes_);
    mix(problem_.hidden, e, class_hidden_);
    sums(
        votes_.rows, 1, votes_.columns, [&](int k, int, int i) { return votes_(k, i) * shares_(k % ways_, i); },
        [&](int k, int, double sum) {
          const double square = sum / masses_[k % ways_], own = factor(square, &class_hidden_(k, 0));
          class_terms_(k, 0) = 2 * own, class_terms_(k, 1) = square * own * own;
        });
    // The query's own squared length is the same for every class, and cancels in the softmax.
    each(branches_, queries_, [&](int b, int q) {
      for (int k = b * ways_; k < (b + 1) * ways_; ++k)
        votes_(k, ways_ + q) = class_terms_(k, 0) * query_factors_(b, q) * votes_(k, ways_ + q) - class_terms_(k, 1);
      softmax(votes_, b * ways_, ways_, ways_ + q);
    });
  }

  const Problem& problem_;
  const int branches_, ways_, queries_;
  const Matrix shares_;  // [ways,n]: the weights of the rows in each prototype, which add up to its mass
  const Matrix masses_, class_terms_, query_factors_, class_hidden_, votes_;
};

inline void transduce(Context& context, View<const double, 4> gram, View<const double, 4> hidden,
                      View<const double, 2> shots, View<const float, 1> weight, View<const float, 1> bias, Index passes,
                      View<float, 3> belief) {
  const Index count = belief.shape[0], ways = belief.shape[2], n = ways + belief.shape[1], branches = gram.shape[1];
  require(branches > 0 && ways > 0 && passes > 0, "branches, ways and passes must be positive");
  require_shape("gram", gram, {count, branches, n, n});
  require_shape("hidden", hidden, {count, branches, n, weight.shape[0]});
  require_shape("shots", shots, {count, ways});
  require_shape("bias", bias, {1});
  solve_episodes<Transducer>(context, {gram, hidden, shots, weight, bias, passes, belief}, count);
}

}  // namespace fsl
