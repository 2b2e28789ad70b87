// Attention. A task packs one head's keys and values as if they were weights, and takes the queries a strip at a time,
// so that only that strip's scores exist.
#pragma once

#include "engine/functions.h"
#include "engine/product.h"

namespace fsl {
namespace {

constexpr Index kStripRows = kTileHeight == 6 ? 30 : 32;

// One head of one image.
class Head {
 public:
  Head(Index tokens, Index width, In<3> rotation, bool halves)
      : tokens_(tokens),
        width_(width),
        rotation_(rotation),
        halves_(halves),
        stride_(round_up(tokens, kPanel) + kCacheLineFloats),
        room_({ceil_div(tokens, kPanel) * width_.panel_words(), ceil_div(width, kPanel) * tokens_.panel_words(),
               Rounded::size(Depth(max(tokens, width)), kMostRows), kMostRows * stride_, kStripRows * kPanel,
               kRowsAtOnce * width, round_up(width, kPanel)}) {}

  void pack_keys(const float* keys, Index stride) const {
    for (Index first = 0; first < tokens_.size; first += kPanel) {
      const Rounded columns{width_, min(kPanel, tokens_.size - first), room_.words(kRounded)};
      columns.fill([&](Index j, Index place) { return rotated(keys + (first + j) * stride, first + j, place); });
      transpose_into(key_panel(first / kPanel), columns);
    }
  }

  // Here the tokens are the depth, so each channel gets a scale. Its mean is kept apart: the rounded weights do not
  // quite sum to 1, and on a flat image the mean is nearly all that the values hold.
  void pack_values(const float* values, Index stride) const {
    float* const channels = room_.floats(kScores);
    for (Index first = 0; first < width_.size; first += kPanel) {
      const Rounded columns{tokens_, min(kPanel, width_.size - first), room_.words(kRounded)};
      across<float>(columns.rows, [&](Index j, auto lanes) FSL_INLINE_LAMBDA {
        for (Index token = 0; token < tokens_.size; token += kWidth) {
          Floats square[kWidth];
          FSL_UNROLL
          for (int i = 0; i < kWidth; ++i)
            square[i] = token + i < tokens_.size ? load(values + (token + i) * stride + first + j, lanes) : Floats{};
          transpose(square);
          FSL_UNROLL
          for (int i = 0; i < kWidth; ++i) store(channels + (j + i) * stride_ + token, square[i]);
        }
      });
      columns.fill([&](Index j, Index) {
        float* const x = channels + j * stride_;  // with zeros up to a whole vector
        const Index padded = round_up(tokens_.size, kWidth);
        const float mean = sum_across<float>(padded, [&](Index i, auto) { return load(x + i); }) / tokens_.size;
        for (Index i = 0; i < padded; i += kWidth) store(x + i, load(x + i) - mean);
        room_.floats(kMeans)[first + j] = mean;
        return x;
      });
      transpose_into(value_panel(first / kPanel), columns);
    }
  }

  // For `count` queries from the token `first` on. The pointers are to that token.
  void attend(const float* queries, Index query_stride, Index first, Index count, float scale, float* y,
              Index stride) const {
    float *const scores = room_.floats(kScores), *const sums = room_.floats(kSums);
    const Rounded rounded{width_, count, room_.words(kRounded)}, weights{tokens_, count, room_.words(kRounded)};
    rounded.fill([&](Index r, Index place) { return rotated(queries + r * query_stride, first + r, place); });
    for (Index r = 0; r < count; ++r) rounded.scale(r, scale * kLog2E);
    for (Index panel = 0; panel * kPanel < tokens_.size; ++panel)
      multiply(rounded, key_panel(panel), scores + panel * kPanel, stride_);
    float peaks[kStripRows], totals[kStripRows];
    for (Index r = 0; r < count; ++r) peaks[r] = largest(scores + r * stride_);
    weights.fill([&](Index r, Index) {
      totals[r] = exponentiate(scores + r * stride_, peaks[r]);
      return scores + r * stride_;
    });
    for (Index r = 0; r < count; ++r) weights.scale(r, 1 / totals[r]);
    for (Index panel = 0; panel * kPanel < width_.size; ++panel) {
      multiply(weights, value_panel(panel), sums, kPanel);
      across_panel(count, panel, width_.size, [&](Index r, Index j, auto lanes) FSL_INLINE_LAMBDA {
        const Index channel = panel * kPanel + j;
        store(y + r * stride + channel, load(sums + r * kPanel + j) + load(room_.floats(kMeans) + channel), lanes);
      });
    }
  }

 private:
  enum Part { kKeys, kValues, kRounded, kScores, kSums, kRotated, kMeans, kParts };
  static constexpr Index kMostRows = kStripRows > kPanel ? kStripRows : kPanel;

  Word* key_panel(Index panel) const { return room_.words(kKeys) + panel * width_.panel_words(); }
  Word* value_panel(Index panel) const { return room_.words(kValues) + panel * tokens_.panel_words(); }

  const float* rotated(const float* x, Index token, Index place) const {
    if (!rotation_.shape[0]) return x;
    const float *own = rotation_.at(token, 0), *other = rotation_.at(token, 1);
    float* __restrict const to = room_.floats(kRotated) + place * width_.size;
    const auto turn = [&](Index i, Index j) FSL_INLINE_LAMBDA {
      to[i] = own[i] * x[i] + other[i] * x[j], to[j] = own[j] * x[j] + other[j] * x[i];
    };
    const Index half = width_.size / 2;
    if (halves_)
      for (Index i = 0; i < half; ++i) turn(i, half + i);
    else
      for (Index i = 0; i < half; ++i) turn(2 * i, 2 * i + 1);
    return to;
  }

  // The lanes past a row's end take no part in `largest`, and weigh nothing in `exponentiate`.
  FSL_INLINE Floats last_vector(const float* scores) const {
    const Index last = (tokens_.size - 1) / kWidth * kWidth;
    Ints lanes;
    for (int lane = 0; lane < kWidth; ++lane) lanes[lane] = lane;
    return lanes < std::int32_t(tokens_.size - last) ? load(scores + last) : Floats{} - __builtin_inff();
  }

  FSL_INLINE float largest(const float* scores) const {
    Floats peaks = last_vector(scores);
    for (Index i = 0; i + kWidth < tokens_.size; i += kWidth) peaks = max(peaks, load(scores + i));
    return largest_lane(peaks);
  }

  // Turns a row into 2^(score - peak), and returns their sum.
  FSL_INLINE float exponentiate(float* scores, float peak) const {
    const Index count = tokens_.size;
    const Floats last = power_of_two(last_vector(scores) - peak);
    Floats totals = last;
    Index i = 0;
    for (; i + kWidth < count; i += kWidth) {
      const Floats powers = power_of_two(load(scores + i) - peak);
      store(scores + i, powers), totals += powers;
    }
    store(scores + i, last);
    return sum_lanes(totals);
  }

  const Depth tokens_, width_;
  const In<3> rotation_;
  const bool halves_;
  const Index stride_;  // of the scores
  const Workspace<kParts> room_;
};

void attention(Pool pool, In<3> queries, In<3> keys, In<3> values, Index heads, double scale, In<3> rotation,
               bool halves, Out<3> y) {
  const Index images = keys.shape[0], tokens = keys.shape[1], asking = queries.shape[1];
  require(0 < heads && heads <= keys.shape[2] && keys.shape[2] % heads == 0, "the heads must share out the channels");
  const Index width = keys.shape[2] / heads;
  require(0 < tokens && asking <= tokens, "there must be a key, and no more queries than keys");
  require_shape("queries", queries, {images, asking, heads * width});
  require_shape("values", values, keys.shape);
  require_shape("y", y, queries.shape);
  if (rotation.shape[0]) require_shape("rotation", rotation, {tokens, 2, width});
  require(!rotation.shape[0] || width % 2 == 0, "channels are rotated in pairs");

  // Each part of a head packs it again, so a head is split only where threads would otherwise wait.
  const Index strips = ceil_div(asking, kStripRows), all_heads = images * heads;
  const bool even = all_heads % max(1, pool.threads) == 0;
  const Index parts = even ? min<Index>(1, strips) : min(strips, pieces_for(pool.threads, all_heads, 4));
  parallel_for(pool, all_heads * parts, [&](Index task) {
    const Index image = task / parts / heads, channel = task / parts % heads * width;
    [[maybe_unused]] const Multiplier multiplier;
    const Head head(tokens, width, rotation, halves);
    head.pack_keys(keys.at(image, 0, channel), keys.stride[1]);
    head.pack_values(values.at(image, 0, channel), values.stride[1]);
    const Range own(strips, task % parts, parts);
    for (Index first = own.begin * kStripRows; first < min(asking, own.end * kStripRows); first += kStripRows)
      head.attend(queries.at(image, first, channel), queries.stride[1], first, min(kStripRows, asking - first), scale,
                  y.at(image, first, channel), y.stride[1]);
  });
}

}  // namespace
}  // namespace fsl
