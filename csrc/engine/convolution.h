// Convolutions as products of windows and filters: in float32, or rounded. A run of windows is gathered, and what
// follows the product is done to each panel while that is in the first cache.
#pragma once

#include "engine/maps.h"
#include "engine/product.h"

namespace fsl {
namespace {

constexpr Index kExactPanel = 32, kExactPixels = 56, kRoundedPixels = 136;
constexpr int kExactRows = FSL_VECTOR_BYTES == 64 ? 8 : 6;
constexpr Index kRoundedBytes = 400'000;  // of a run's windows, which share the second cache with the weights

inline Index window_depth(const Layer& layer, Index channels) {
  return layer.size * layer.size * (channels / layer.groups);
}

// The windows of successive pixels.
class Windows {
 public:
  Windows(const Step& step, Index group, Index first_pixel)
      : step_(step),
        size_(step.layer.size),
        inputs_(step.x.channels / step.layer.groups),
        first_channel_(group * inputs_),
        cursor_(step.y, first_pixel) {
    find_lines();
  }

  // The next window's numbers less `origin`, in `to`, which has room for a vector more.
  FSL_INLINE const float* next_shifted(const float* origin, float* to) {
    for (Index r = 0; r < size_; ++r) copy_row<true>(r, origin + r * size_ * inputs_, to + r * size_ * inputs_);
    if (cursor_.advance()) find_lines();
    return to;
  }

  // The rows of the next `count` windows, in `rows [size,kExactPixels]`. Those that do not lie in one piece as they
  // are needed are copied to `spare`.
  void find_rows(Index count, const float** rows, float* spare) {
    const Index stride = step_.layer.stride, pitch = step_.x.pitch, length = round_up(size_ * inputs_, kWidth) + kWidth;
    const Index last_left = step_.x.width - size_;
    const bool in_one_piece = !gate_ && (size_ == 1 || pitch == inputs_);
    for (Index done = 0; done < count;) {
      const Index first = cursor_.column * stride - step_.layer.padding;
      const bool inside = in_one_piece && 0 <= first && first <= last_left;
      const Index run =
          inside ? min(min(count - done, step_.y.width - cursor_.column), (last_left - first) / stride + 1) : 1;
      for (Index r = 0; r < size_; ++r) {
        const float** const to = rows + r * kExactPixels + done;
        const float* from = lines_[r] && inside ? lines_[r] + first * pitch : spare;
        if (from == spare) copy_row<false>(r, nullptr, spare), spare += length;
        for (Index i = 0, pace = lines_[r] ? stride * pitch : 0; i < run; ++i) to[i] = from + i * pace;
      }
      done += run, cursor_.column += run - 1;
      if (cursor_.advance()) find_lines();
    }
  }

 private:
  void find_lines() {
    const Index image = cursor_.line / step_.y.height;
    const Index top = cursor_.line % step_.y.height * step_.layer.stride - step_.layer.padding;
    for (Index r = 0, row = top; r < size_; ++r, ++row)
      lines_[r] =
          0 <= row && row < step_.x.height ? step_.x.line(image * step_.x.height + row) + first_channel_ : nullptr;
    gate_ = step_.gate.data ? step_.gate.line(image) + first_channel_ : nullptr;
  }

  template <bool Shifted>
  FSL_INLINE void copy_row(Index r, const float* origin, float* to) const {
    const float *const gate = gate_, *const line = lines_[r];
    const Index left = cursor_.column * step_.layer.stride - step_.layer.padding, inputs = inputs_;
    for (Index c = 0, place = 0; c < size_; ++c, place += inputs) {
      const float* const from =
          line && 0 <= left + c && left + c < step_.x.width ? line + (left + c) * step_.x.pitch : nullptr;
      across<float>(inputs, [&](Index i, auto lanes) FSL_INLINE_LAMBDA {
        Floats v = from ? load(from + i, lanes) : Floats{};
        if (gate) v *= load(gate + i, lanes);
        store(to + place + i, Shifted ? v - load(origin + place + i, lanes) : v);
      });
    }
  }

  const Step& step_;
  const Index size_, inputs_, first_channel_;
  const float *gate_, *lines_[kLargestWindow];
  Cursor cursor_;
};

// Where a run's results go.
class Outputs {
 public:
  Outputs(const Step& step, Range pixels) : bias_(step.layer.bias.data), activate_(step.layer), skips_(step.skip.data) {
    const Index width = step.y.width;
    for (Index line = pixels.begin / width, first = pixels.begin % width; count_ < pixels.size(); ++line, first = 0) {
      const Index run = min(width - first, pixels.size() - count_), pitch = step.y.pitch, skip_pitch = step.skip.pitch;
      float* const to = step.y.line(line) + first * pitch;
      for (Index i = 0; i < run; ++i) to_[count_ + i] = to + i * pitch;
      const float* const skip = skips_ ? step.skip.line(line) + first * skip_pitch : nullptr;
      for (Index i = 0; i < run && skips_; ++i) skip_[count_ + i] = skip + i * skip_pitch;
      count_ += run;
    }
  }

  // From `sums [pixels,kPanel]`.
  [[gnu::noinline]] void finish(const float* sums, Index first_channel, Index channels) const {
    const Nonlinearity activate = activate_;
    const Index count = count_;
    const bool skips = skips_;
    across<float>(channels, [&](Index j, auto lanes) FSL_INLINE_LAMBDA {
      const Index channel = first_channel + j;
      const Floats bias = load(bias_ + channel, lanes);
      for (Index r = 0; r < count; ++r) {
        Floats result = load(sums + r * kPanel + j) + bias;
        if (skips) {
          __builtin_prefetch(skip_[r] + channel + kPanel, 0, 2);
          result += load(skip_[r] + channel, lanes);
        }
        __builtin_prefetch(to_[r] + channel + kPanel, 1, 2);
        store(to_[r] + channel, activate(result), lanes);
      }
    });
  }

 private:
  const float* bias_;
  Nonlinearity activate_;
  bool skips_;
  Index count_ = 0;
  float* to_[kRoundedPixels];
  const float* skip_[kRoundedPixels];
};

// sums [count,kPanel] = windows * filters. `rows` are from `find_rows`, and those of the filters kExactPanel apart.
template <int Vectors>
[[gnu::noinline]] void multiply_exactly(const float* const* rows, Index count, Index size, Index length,
                                        const float* filters, float* sums) {
  for (Index first = 0; first < count; first += kExactRows) {
    Floats tile[kExactRows][Vectors] = {};
    const float* filter = filters;
    for (Index row = 0; row < size; ++row) {
      const float* left[kExactRows];  // past the end, the last window stands in
      FSL_UNROLL
      for (int r = 0; r < kExactRows; ++r) left[r] = rows[row * kExactPixels + min(first + r, count - 1)];
      for (Index k = 0; k < length; ++k, filter += kExactPanel) {
        Floats right[Vectors];
        FSL_UNROLL
        for (int v = 0; v < Vectors; ++v) right[v] = load(filter + v * kWidth);
        FSL_UNROLL
        for (int i = 0; i < kExactRows * Vectors; ++i)
          tile[i / Vectors][i % Vectors] += left[i / Vectors][k] * right[i % Vectors];
      }
    }
    FSL_UNROLL
    for (int i = 0; i < kExactRows * Vectors; ++i)
      store(sums + (first + i / Vectors) * kPanel + i % Vectors * kWidth, tile[i / Vectors][i % Vectors]);
  }
}

// Calls body(pixels) for nearly equal runs of whole tiles of the lines' pixels. `most` is at least a tile.
template <class Body>
FSL_INLINE void for_pixel_runs(const Map& map, Range lines, Index tile, Index most, Body body) {
  const Index first = lines.begin * map.width, end = lines.end * map.width, tiles = ceil_div(end - first, tile);
  const Index runs = ceil_div(tiles, most / tile);
  for (Index run = 0; run < runs; ++run) {
    const Range some(tiles, run, runs);
    body(Range::of(first + some.begin * tile, min(end, first + some.end * tile)));
  }
}

void convolve_exactly(const Step& step, Range lines) {
  const Layer& layer = step.layer;
  const Index length = window_depth(layer, step.x.channels) / layer.size;
  const Index each = layer.channels / layer.groups, parts = ceil_div(each, kExactPanel);
  const Workspace room({kExactPixels * layer.size * (length + 2 * kWidth), kExactPixels * kPanel});
  for_pixel_runs(step.y, lines, kExactRows, kExactPixels, [&](Range pixels) {
    const Outputs outputs(step, pixels);
    for (Index group = 0; group < layer.groups; ++group) {
      const float* rows[kLargestWindow * kExactPixels];
      Windows(step, group, pixels.begin).find_rows(pixels.size(), rows, room.floats(0));
      for (Index first = 0; first < each; first += kPanel) {
        const float* filters = layer.weight.at(group * parts + first / kExactPanel, 0, first % kExactPanel);
        const auto multiply = each - first > kWidth ? multiply_exactly<2> : multiply_exactly<1>;
        multiply(rows, pixels.size(), layer.size, length, filters, room.floats(1));
        outputs.finish(room.floats(1), group * each + first, min(kPanel, each - first));
      }
    }
  });
}

void convolve_rounded(const Step& step, Range lines) {
  const Layer& layer = step.layer;
  const Depth depth(window_depth(layer, step.x.channels));
  const Index each = layer.channels / layer.groups, panels = ceil_div(each, kPanel);
  const Index stride = round_up(depth.size, kWidth) + kWidth;
  const Index most = min(kRoundedPixels, max<Index>(64, kRoundedBytes / (depth.blocks * depth.each * 2)));
  [[maybe_unused]] const Multiplier multiplier;
  for_pixel_runs(step.y, lines, kTileHeight, most, [&](Range pixels) {
    const Workspace room({Rounded::size(depth, pixels.size()), kRowsAtOnce * stride, pixels.size() * kPanel});
    const Rounded rounded{depth, pixels.size(), room.words(0)};
    const Outputs outputs(step, pixels);
    for (Index group = 0; group < layer.groups; ++group) {
      Windows windows(step, group, pixels.begin);
      const float* const origin = layer.origin.at(group * depth.size);
      rounded.fill([&](Index, Index place) { return windows.next_shifted(origin, room.floats(1) + place * stride); });
      for (Index panel = 0, first = 0; panel < panels; ++panel, first += kPanel) {
        const auto product = each - first > kWidth ? multiply<2> : multiply<1>;
        product(rounded, layer.packed.at(group * panels + panel), room.floats(2), kPanel);
        outputs.finish(room.floats(2), group * each + first, min(kPanel, each - first));
      }
    }
  });
}

}  // namespace
}  // namespace fsl
