// What lies between the products. Each is a few times more exact than they are, and lets NaN through.
#pragma once

#include "engine/rounding.h"

namespace fsl {
namespace {

constexpr float kLog2E = 1.442695041f;
// Beyond 2^40 a sigmoid or a softmax has nothing more to tell, and the square of 2^-40 is not yet subnormal, which
// would be slow.
constexpr float kLargestExponent = 40;

// 2^x within 4e-6, for x under 127.
FSL_INLINE Floats power_of_two(Floats x) {
  x = max(Floats{} - kLargestExponent, x);
  const Floats shifted = x + (kRounder + 127), part = x - (shifted - (kRounder + 127));
  const Floats near_one =
      (((9.582853e-3f * part + 5.590643e-2f) * part + 2.402410e-1f) * part + 6.931242e-1f) * part + 1;
  return near_one * Floats(Words(shifted) << 23);
}

// The formula at `mlp` in engine.h, which covers GELU, its approximations and SiLU.
class Activation {
 public:
  explicit Activation(In<1> coefficients) {
    require_shape("coefficients", coefficients, {4});
    for (int i = 0; i < 4; ++i) c_[i] = -kLog2E * *coefficients.at(i);
  }

  FSL_INLINE Floats operator()(Floats z) const {
    const Floats square = min(Floats{} + 36, z * z);
    const Floats exponent = z * (((c_[3] * square + c_[2]) * square + c_[1]) * square + c_[0]);
    return z / (1 + power_of_two(min(Floats{} + kLargestExponent, exponent)));
  }

 private:
  float c_[4];
};

// Any of `Layer::Function`.
class Nonlinearity {
 public:
  explicit Nonlinearity(const Layer& layer)
      : smooth_(layer.coefficients),
        function_(layer.function),
        slope_(*layer.coefficients.at(0)),
        highest_(*layer.coefficients.at(1)) {
    require_below("a function", &function_, 1, Layer::kHardSwish + 1);
  }

  FSL_INLINE Floats operator()(Floats z) const {
    if (function_ == Layer::kClipped) return min(Floats{} + highest_, max(slope_ * z, z));
    if (function_ == Layer::kSmooth) return smooth_(z);
    if (function_ == Layer::kSigmoid) return 1 / (1 + power_of_two(min(Floats{} + kLargestExponent, -kLog2E * z)));
    const Floats ramp = min(Floats{} + 1, max(Floats{}, z * (1.f / 6) + 0.5f));
    return function_ == Layer::kHardSwish ? z * ramp : ramp;
  }

 private:
  Activation smooth_;
  Index function_;
  float slope_, highest_;
};

// `to` may be `x`.
[[gnu::noinline]] void normalise_row(const float* x, In<1> gamma, In<1> beta, float eps, float* to) {
  const Index n = gamma.shape[0];
  const float mean = sum_across<float>(n, [&](Index i, auto lanes) { return load(x + i, lanes); }) / n;
  const float squares = sum_across<float>(n, [&](Index i, auto lanes) {
    store(to + i, load(x + i, lanes) - mean, lanes);
    const Floats centred = load(to + i, lanes);  // with zeros past the end
    return centred * centred;
  });
  const float factor = 1 / __builtin_sqrtf(squares / n + eps);
  across<float>(n, [&](Index i, auto lanes) FSL_INLINE_LAMBDA {
    store(to + i, load(to + i, lanes) * factor * load(gamma.data + i, lanes) + load(beta.data + i, lanes), lanes);
  });
}

void layer_norm(Pool pool, In<2> x, In<1> gamma, In<1> beta, double eps, Out<2> y) {
  require_shape("gamma", gamma, {x.shape[1]});
  require_shape("beta", beta, {x.shape[1]});
  require_shape("y", y, x.shape);
  const Index parts = min<Index>(pool.threads, ceil_div(x.shape[0], 32));
  parallel_for(pool, parts, [&](Index part) {
    const Range rows(x.shape[0], part, parts);
    for (Index r = rows.begin; r < rows.end; ++r) normalise_row(x.at(r), gamma, beta, eps, y.at(r));
  });
}

}  // namespace
}  // namespace fsl
