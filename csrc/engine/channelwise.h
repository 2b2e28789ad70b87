// The layers that multiply no matrices: depthwise convolutions, pooling and norms, all in float32.
#pragma once

#include "cpu/activation.h"
#include "engine/maps.h"

namespace fsl {
namespace {

constexpr int kStrip = 7;  // outputs side by side, which share their inputs. Most maps' sides are multiples of it.

// One line. A window's row is taken `Taps` at a time, which divides its size.
template <int Taps, int Stride, bool Pooled>
[[gnu::noinline]] void slide_windows(const Step& step, Index line) {
  constexpr int kInputs = (kStrip - 1) * Stride + Taps;
  const Layer& layer = step.layer;
  const Index size = layer.size, width = step.x.width, pitch = step.x.pitch,
              top = line % layer.height * Stride - layer.padding;
  const Range under = step.lines_under(line);
  const Index first_row = max<Index>(0, -top), rows = under.size();
  const float* lines[kLargestWindow];
  for (Index r = 0; r < rows; ++r) lines[r] = step.x.line(under.begin + r);
  const float* const gate = step.gate.data ? step.gate.line(line / layer.height) : nullptr;
  const float* const skip = step.skip.data ? step.skip.line(line) : nullptr;
  float* const to = step.y.line(line);
  const Index y_pitch = step.y.pitch, skip_pitch = step.skip.pitch;
  const In<3> weight = layer.weight;
  const Nonlinearity activate(layer);
  const Floats outside = Pooled ? Floats{} - __builtin_inff() : Floats{};

  for (Index first = 0; first < layer.width; first += kStrip) {
    const Index left = first * Stride - layer.padding, count = min<Index>(kStrip, layer.width - first);
    across<float>(layer.channels, [&](Index channel, auto lanes) FSL_INLINE_LAMBDA {
      Floats sums[kStrip];
      FSL_UNROLL
      for (Floats& sum : sums) sum = outside;
      for (Index r = 0; r < rows; ++r)
        for (Index tap = 0; tap < size; tap += Taps) {
          Floats taps[Taps];
          FSL_UNROLL
          for (int t = 0; t < Taps; ++t)
            taps[t] = Pooled ? Floats{} : load(weight.at(first_row + r, tap + t, channel), lanes);
          const auto take = [&](int i, Floats v) FSL_INLINE_LAMBDA {
            FSL_UNROLL
            for (int t = 0; t < Taps; ++t)
              if (const int j = (i - t) / Stride; i >= t && (i - t) % Stride == 0 && j < kStrip)
                sums[j] = Pooled ? larger(sums[j], v) : sums[j] + taps[t] * v;
          };
          const float* const from = lines[r] + channel;
          _Pragma("GCC unroll 32") for (int i = 0; i < kInputs; ++i) {
            const Index column = left + tap + i;
            if (std::uint64_t(column) < std::uint64_t(width)) take(i, in_register(load(from + column * pitch, lanes)));
          }
        }
      const Floats factor = gate ? load(gate + channel, lanes) : Floats{} + 1,
                   bias = load(layer.bias.at(channel), lanes);
      FSL_UNROLL
      for (int j = 0; j < kStrip; ++j) {
        if (j >= count) break;
        Floats result = sums[j] * factor + bias;
        if (skip) result += load(skip + (first + j) * skip_pitch + channel, lanes);
        store(to + (first + j) * y_pitch + channel, activate(result), lanes);
      }
    });
  }
}

template <int Stride>
auto slider_for(const Layer& layer) {
  if (layer.kind == Layer::kMaxPool) return slide_windows<1, Stride, true>;
  if (layer.size == 3) return slide_windows<3, Stride, false>;
  if (layer.size == 5) return slide_windows<5, Stride, false>;
  return layer.size == 7 && Stride == 1 ? slide_windows<7, 1, false> : slide_windows<1, Stride, false>;
}

void filter_channels(const Step& step, Range lines) {
  const auto slide = step.layer.stride == 1 ? slider_for<1>(step.layer) : slider_for<2>(step.layer);
  for (Index line = lines.begin; line < lines.end; ++line) slide(step, line);
}

// Each line of the output is an image. A row is summed apart, so that the rounding does not grow with the map.
void average(const Step& step, Range images) {
  const Map& x = step.x;
  for (Index image = images.begin; image < images.end; ++image) {
    float* const to = step.y.line(image);
    for (Index row = 0; row < x.height; ++row) {
      const float* const from = x.line(image * x.height + row);
      across<float>(x.channels, [&](Index channel, auto lanes) FSL_INLINE_LAMBDA {
        Floats sum = {};
        for (Index column = 0; column < x.width; ++column) sum += load(from + column * x.pitch + channel, lanes);
        sum *= 1.f / (x.height * x.width);
        store(to + channel, row ? load(to + channel, lanes) + sum : sum, lanes);
      });
    }
  }
}

void normalise_pixels(const Step& step, Range lines) {
  const In<1> gamma{step.layer.weight.data, {step.layer.channels}, {1}};
  for (Index line = lines.begin; line < lines.end; ++line) {
    const float* const from = step.x.line(line);
    float* const to = step.y.line(line);
    for (Index column = 0; column < step.y.width; ++column)
      normalise_row(from + column * step.x.pitch, gamma, step.layer.bias, step.layer.eps, to + column * step.y.pitch);
  }
}

}  // namespace
}  // namespace fsl
