// The SGD heads of Baseline and Baseline++, as in fsl_fast/ops/sgd_logits.py. No step leaves the span of the support
// and the starting weights, so all steps are taken there.
#pragma once

#include "cpu/classes.h"
#include "cpu/linear_head.h"
#include "draws.h"

namespace fsl {
namespace {

struct SgdRule {
  double lr, momentum, dampening, weight_decay;
};

// One row a class: its weights, then its bias or, in a cosine head, its gain.
class SgdHead {
 public:
  SgdHead(Matrix<double>& start, bool cosine, SgdRule rule)
      : head_(start),
        velocity_(start.rows, start.columns),
        gradient_(start.rows, start.columns),
        norms_(start.rows),
        last_(start.columns - 1),
        cosine_(cosine),
        cosine_scale_(start.rows <= 200 ? 2 : 10),
        rule_(rule) {
    measure();
    for (Index c = 0; cosine && c < head_.rows; ++c) head_[c][last_] = norms_[c];
  }

  // `inputs` end in 1, or for a cosine head in 0.
  void step(const Matrix<double>& inputs, const Index* labels) {
    const Matrix<double> errors = dots(head_, inputs);
    for (Index c = 0; cosine_ && c < head_.rows; ++c)
      for (Index i = 0; i < inputs.rows; ++i) errors[c][i] *= gain(c);
    for (Index i = 0; i < inputs.rows; ++i) {
      softmax_column(errors, i);
      errors[labels[i]][i] -= 1;
    }
    multiply(errors, inputs, gradient_);
    for (Index c = 0; cosine_ && c < head_.rows; ++c) through_normalisation(c);

    const bool undamped = steps_++ == 0 || rule_.momentum == 0;
    const double share = 1.0 / inputs.rows, fresh = undamped ? 1 : 1 - rule_.dampening;
    double* __restrict w = head_[0], * __restrict velocity = velocity_[0], * __restrict gradient = gradient_[0];
    const SgdRule rule = rule_;
    for (Index j = 0, size = head_.rows * head_.stride; j < size; ++j) {
      velocity[j] = rule.momentum * velocity[j] + fresh * (share * gradient[j] + rule.weight_decay * w[j]);
      w[j] -= rule.lr * velocity[j];
    }
    measure();
  }

  // Turns a cosine head into the plain weights, with no bias, that score the same.
  void fold() const {
    for (Index c = 0; cosine_ && c < head_.rows; ++c) {
      for (Index j = 0; j < last_; ++j) head_[c][j] *= gain(c);
      head_[c][last_] = 0;
    }
  }

 private:
  void measure() const {
    for (Index c = 0; cosine_ && c < head_.rows; ++c) norms_[c] = __builtin_sqrt(dot(head_[c], head_[c], last_));
  }

  double gain(Index c) const { return cosine_scale_ * head_[c][last_] / norms_[c]; }

  // From the gradient of the folded weights to those of the direction and the gain.
  void through_normalisation(Index c) const {
    const double along = dot(gradient_[c], head_[c], last_) / norms_[c], radial = along / norms_[c], factor = gain(c);
    for (Index j = 0; j < last_; ++j) gradient_[c][j] = factor * (gradient_[c][j] - radial * head_[c][j]);
    gradient_[c][last_] = cosine_scale_ * along;
  }

  const Matrix<double>& head_;
  const Matrix<double> velocity_, gradient_;
  const Buffer<double> norms_;
  const Index last_;
  const bool cosine_;
  const double cosine_scale_;
  const SgdRule rule_;
  Index steps_ = 0;
};

// The keys are distinct, so counting the smaller ones sorts them. That costs less than the epoch which follows.
inline void draw_order(Stream stream, const Buffer<Index>& order) {
  const Index items = order.size();
  const Buffer<std::uint32_t> keys(items);
  for (Index i = 0; i < items; ++i) keys[i] = stream.bits(i);
  for (Index i = 0; i < items; ++i) {
    std::uint32_t smaller = 0;
    for (Index j = 0; j < items; ++j) smaller += keys[j] < keys[i];
    order[smaller] = i;
  }
}

void sgd_logits(Pool pool, In<2> features, Episodes episodes, View<const Index, 1> seeds, View<const double, 3> start,
                View<const Index, 3> order, bool cosine, Index epochs, Index batch, double lr, double momentum,
                double dampening, double weight_decay, Out<3> logits) {
  const Index count = episodes.count(), items = episodes.items(), ways = episodes.ways, width = features.shape[1];
  require(batch > 0, "batch must be positive");
  require_rounds("epochs", epochs);
  require_shape("seeds", seeds, {count});
  if (start.shape[0]) require_shape("start", start, {count, ways, width + 1});
  if (order.shape[0]) require_shape("order", order, {count, epochs, items});
  for (Index e = 0; e < order.shape[0]; ++e)
    for (Index epoch = 0; epoch < epochs; ++epoch) require_below("order", order.at(e, epoch), items, items);

  for_each_episode(pool, features, episodes, logits, [&](Index e) {
    const Reading read{features, nullptr, cosine};
    const Classes classes(episodes, e);
    const Matrix<double> rows(items + ways, width);
    const Buffer<double> start_bias(ways);
    const double bound = 1 / __builtin_sqrt(width);
    for (Index i = 0; i < items; ++i) read(*episodes.support.at(e, i), rows[i]);
    for (Index c = 0; c < ways; ++c) {
      const Stream stream = Stream::of_class(*seeds.at(e), classes.place(c, 0));
      const auto value = [&](Index d) { return start.shape[0] ? *start.at(e, c, d) : bound * stream.uniform(d); };
      for (Index d = 0; d < width; ++d) rows[items + c][d] = value(d);
      start_bias[c] = value(width);
    }

    const Span span(rows);
    const Matrix<double> z = span.coordinates(0, items, cosine ? 0 : 1);
    Matrix<double> w = span.coordinates(items, ways, 0), inputs(min(batch, items), z.columns);
    for (Index c = 0; c < ways; ++c) w[c][span.rank()] = start_bias[c];
    SgdHead head(w, cosine, {lr, momentum, dampening, weight_decay});
    const Buffer<Index> drawn(items), labels(inputs.rows);
    for (Index epoch = 0; epoch < epochs; ++epoch) {
      if (!order.shape[0]) draw_order(Stream::of_epoch(*seeds.at(e), epoch), drawn);
      const Index* visits = order.shape[0] ? order.at(e, epoch) : drawn.data();
      for (Index first = 0; first < items; first += inputs.rows) {
        inputs.rows = min(batch, items - first);
        for (Index i = 0; i < inputs.rows; ++i) {
          __builtin_memcpy(inputs[i], z[visits[first + i]], z.columns * sizeof(double));
          labels[i] = *episodes.labels.at(e, visits[first + i]);
        }
        head.step(inputs, labels.data());
      }
    }
    head.fold();
    score_queries(read, episodes, e, span.lift(w), column_of(w, span.rank()), logits);
  });
}

}  // namespace
}  // namespace fsl
