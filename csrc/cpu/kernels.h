// The CPU kernels, as one table for each instruction set. Callers allocate; outputs come last.
#pragma once

#include "cpu/pool.h"
#include "view.h"

namespace fsl {

template <int N>
using In = View<const float, N>;
template <int N>
using Out = View<float, N>;

struct Kernels {
  // `norms [E,Q+ways]` receives those of the queries and prototypes, for the cosine's backward; it may be empty.
  void (*prototype_logits)(Pool, In<2> features, Episodes, bool cosine, Out<3> logits, Out<2> norms);
  // Backward kernels add to `gradient`.
  void (*prototype_logits_backward)(Pool, In<3> grad, In<2> features, Episodes, bool cosine, In<3> logits, In<2> norms,
                                    Out<2> gradient);
  void (*transduce)(Pool, List<In<2>> branches, List<In<2>> hidden, In<1> weight, double bias, Episodes, Index passes,
                    Out<3> belief);
  // The last axis of `neighbours` has size k, or 0 to keep none.
  void (*dn4_logits)(Pool, In<3> descriptors, Episodes, Index k, Out<3> logits, View<std::int32_t, 5> neighbours);
  void (*dn4_logits_backward)(Pool, In<3> grad, In<3> descriptors, View<const Index, 2> support,
                              View<const Index, 2> query, View<const std::int32_t, 5> neighbours, Out<3> gradient);
  // `z` is x weight^T. With `fused` the kernel computes it, and otherwise reads it. In `training` it fills
  // `mean` and the unbiased `var` of z + bias, and otherwise reads them.
  void (*linear_bn_relu)(Pool, In<2> x, In<2> weight, In<1> bias, In<1> gamma, In<1> beta, bool training, double eps,
                         bool fused, Out<2> y, Out<2> z, Out<1> mean, Out<1> var);
  // With `fused` it fills `dx` and `dweight`, unless they have no rows. Otherwise it fills `dz`.
  void (*linear_bn_relu_backward)(Pool, In<2> grad, In<2> x, In<2> weight, In<1> bias, In<1> gamma, In<1> beta, In<2> z,
                                  In<1> mean, In<1> var, bool training, double eps, bool fused, Out<2> dz, Out<2> dx,
                                  Out<2> dweight, Out<1> dbias, Out<1> dgamma, Out<1> dbeta);
  void (*logistic_logits)(Pool, In<2> features, Episodes, double c, Out<3> logits);
  void (*ridge_logits)(Pool, In<2> features, Episodes, double penalty, Out<3> logits);
  // Where `start` or `order` has no episodes, the seeds draw it.
  void (*sgd_logits)(Pool, In<2> features, Episodes, View<const Index, 1> seeds, View<const double, 3> start,
                     View<const Index, 3> order, bool cosine, Index epochs, Index batch, double lr, double momentum,
                     double dampening, double weight_decay, Out<3> logits);
  // `alpha` is the order of both entropies: 1 for Shannon's.
  void (*tim_logits)(Pool, In<2> features, Episodes, Index steps, double lr, double temperature, double labelled,
                     double marginal, double conditional, double alpha, bool cosine, Out<3> logits);
  // Of x = features[rows] - origins, where `origins` may have no rows: vectors x^T and |x|^2, and weights x.
  void (*row_products)(Pool, In<2> features, View<const Index, 2> rows, In<3> vectors, In<2> origins, Out<3> products,
                       Out<2> squares);
  void (*row_sums)(Pool, In<2> features, View<const Index, 2> rows, In<3> weights, In<2> origins, Out<3> sums);
  void (*row_gram)(Pool, In<2> features, View<const Index, 2> rows, Out<3> gram);
  // Maps are [B,H,W,C] and `weight` is [K,3,3,C]. `transposed` makes the input's gradient from the output's. `bias`
  // and `skip` may be empty.
  void (*conv3x3)(Pool, In<4> x, In<4> weight, bool transposed, In<1> bias, In<4> skip, double slope, bool pooled,
                  Index tile, Out<4> y);
  void (*conv3x3_weight_gradient)(Pool, In<4> grad, In<4> x, Index tile, Out<4> gradient);
  // `var` is biased. `skip` and `dskip` may be empty.
  void (*bn_pool_relu)(Pool, In<4> z, In<1> gamma, In<1> beta, double eps, In<4> skip, double slope, bool pooled,
                       Out<4> y, Out<1> mean, Out<1> var);
  void (*bn_pool_relu_backward)(Pool, In<4> grad, In<4> z, In<1> gamma, In<1> beta, double eps, In<4> skip,
                                double slope, bool pooled, In<1> mean, In<1> var, Out<4> dz, Out<4> dskip,
                                Out<1> dgamma, Out<1> dbeta);
  // The same after 3x3 max pooling of stride 2 and padding 1, and without a skip.
  void (*bn_overlap_relu)(Pool, In<4> z, In<1> gamma, In<1> beta, double eps, double slope, Out<4> y, Out<1> mean,
                          Out<1> var);
  void (*bn_overlap_relu_backward)(Pool, In<4> grad, In<4> z, In<1> gamma, In<1> beta, double eps, double slope,
                                   In<1> mean, In<1> var, Out<4> dz, Out<1> dgamma, Out<1> dbeta);
  // RGB images [H,W,3], of which one side differs.
  void (*resize)(Pool, View<const std::uint8_t, 3> image, View<std::uint8_t, 3> resized);
  // The ceiling of the benchmarks. Each task runs from registers alone, and stores how many multiply-adds it did.
  void (*multiply_adds)(Pool, Index rounds, Out<1> counts);

  template <class Visit>
  void for_each(Visit visit) const {
    visit("prototype_logits", prototype_logits);
    visit("prototype_logits_backward", prototype_logits_backward);
    visit("transduce", transduce);
    visit("dn4_logits", dn4_logits);
    visit("dn4_logits_backward", dn4_logits_backward);
    visit("linear_bn_relu", linear_bn_relu);
    visit("linear_bn_relu_backward", linear_bn_relu_backward);
    visit("logistic_logits", logistic_logits);
    visit("ridge_logits", ridge_logits);
    visit("sgd_logits", sgd_logits);
    visit("tim_logits", tim_logits);
    visit("row_products", row_products);
    visit("row_sums", row_sums);
    visit("row_gram", row_gram);
    visit("conv3x3", conv3x3);
    visit("conv3x3_weight_gradient", conv3x3_weight_gradient);
    visit("bn_pool_relu", bn_pool_relu);
    visit("bn_pool_relu_backward", bn_pool_relu_backward);
    visit("bn_overlap_relu", bn_overlap_relu);
    visit("bn_overlap_relu_backward", bn_overlap_relu_backward);
    visit("resize", resize);
    visit("multiply_adds", multiply_adds);
  }
};

struct InstructionSet {
  const char* name;
  bool usable;  // on this CPU
  const Kernels* kernels;
};

// Fastest first.
List<InstructionSet> instruction_sets();

}  // namespace fsl
