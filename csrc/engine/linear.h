// Linear layers. A run of rows is normalised and rounded in one pass, and what follows the product is done to each
// panel while that is in the first cache. An MLP's hidden rows never leave the second.
#pragma once

#include "engine/functions.h"
#include "engine/product.h"

namespace fsl {
namespace {

constexpr Index kLinearRows = 136, kMlpRows = 72;

inline Index outputs_of(const Linear& layer) { return layer.bias.shape[0]; }

inline void require_layer(const Linear& layer, Depth depth) {
  require_packed("weight", layer.weight, outputs_of(layer), depth);
  require_shape("gamma", layer.gamma, {layer.gamma.shape[0] ? depth.size : 0});
  require_shape("beta", layer.beta, layer.gamma.shape);
}

// `spare` has room for kRowsAtOnce rows.
inline void round_inputs(const Linear& layer, const float* x, Index stride, const Rounded& rounded, float* spare) {
  rounded.fill([&](Index r, Index place) -> const float* {
    if (!layer.gamma.shape[0]) return x + r * stride;
    normalise_row(x + r * stride, layer.gamma, layer.beta, layer.eps, spare + place * rounded.depth.size);
    return spare + place * rounded.depth.size;
  });
}

// `sums` has room for a panel.
[[gnu::noinline]] void project(const Linear& layer, const Rounded& x, float* sums, bool add, float* y, Index stride) {
  for (Index panel = 0; panel < layer.weight.shape[0]; ++panel, y += kPanel) {
    const float* bias = layer.bias.at(panel * kPanel);
    multiply(x, layer.weight.at(panel), sums, kPanel);
    across_panel(x.rows, panel, outputs_of(layer), [&](Index r, Index j, auto lanes) FSL_INLINE_LAMBDA {
      const Floats result = load(sums + r * kPanel + j) + load(bias + j, lanes);
      float* to = y + r * stride + j;
      __builtin_prefetch(to + kPanel, 1, 2);
      store(to, add ? load(to, lanes) + result : result, lanes);
    });
  }
}

void linear(Pool pool, In<2> x, Linear layer, bool add, Out<2> y) {
  const Depth depth(x.shape[1]);
  require_layer(layer, depth);
  require_shape("y", y, {x.shape[0], outputs_of(layer)});
  for_row_runs(pool, x.shape[0], kLinearRows, [&](Range rows) {
    const Workspace room({Rounded::size(depth, rows.size()), kRowsAtOnce * depth.size, rows.size() * kPanel});
    const Rounded rounded{depth, rows.size(), room.words(0)};
    round_inputs(layer, x.at(rows.begin), x.stride[0], rounded, room.floats(1));
    project(layer, rounded, room.floats(2), add, y.at(rows.begin), y.stride[0]);
  });
}

// `sums` has room for two panels.
[[gnu::noinline]] void expand(const Linear& up, const Linear& values, Activation activation, const Rounded& x,
                              float* sums, float* hidden, Index stride) {
  const bool gated = outputs_of(values);
  float* const value_sums = sums + x.rows * kPanel;
  for (Index panel = 0; panel < up.weight.shape[0]; ++panel) {
    multiply(x, up.weight.at(panel), sums, kPanel);
    if (gated) multiply(x, values.weight.at(panel), value_sums, kPanel);
    across_panel(x.rows, panel, outputs_of(up), [&](Index r, Index j, auto lanes) FSL_INLINE_LAMBDA {
      const Index column = panel * kPanel + j;
      Floats result = activation(load(sums + r * kPanel + j) + load(up.bias.at(column), lanes));
      if (gated) result *= load(value_sums + r * kPanel + j) + load(values.bias.at(column), lanes);
      store(hidden + r * stride + column, result);
    });
  }
}

void mlp(Pool pool, Linear up, Linear values, In<1> coefficients, Linear down, Out<2> x) {
  const Depth depth(x.shape[1]), hidden(outputs_of(up));
  const Activation activation(coefficients);
  require_layer(up, depth);
  require_layer(values, depth);
  require_layer(down, hidden);
  require(!outputs_of(values) || outputs_of(values) == hidden.size, "the gates and the values differ in number");
  require_shape("bias", down.bias, {depth.size});
  const Index stride = (ceil_div(hidden.size, kCacheLineFloats) | 1) * kCacheLineFloats;
  for_row_runs(pool, x.shape[0], kMlpRows, [&](Range rows) {
    const Index count = rows.size(), widest = max(depth.size, hidden.size);
    const Workspace room(
        {Rounded::size(Depth(widest), count), kRowsAtOnce * widest, 2 * count * kPanel, count * stride});
    const Rounded inputs{depth, count, room.words(0)}, activations{hidden, count, room.words(0)};
    round_inputs(up, x.at(rows.begin), x.stride[0], inputs, room.floats(1));
    expand(up, values, activation, inputs, room.floats(2), room.floats(3), stride);
    round_inputs(down, room.floats(3), stride, activations, room.floats(1));
    project(down, activations, room.floats(2), true, x.at(rows.begin), x.stride[0]);
  });
}

}  // namespace
}  // namespace fsl
