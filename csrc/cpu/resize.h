// Pillow's bilinear resize along one axis, bit for bit: weights of 22 bits, and sums that are rounded to 8.
#pragma once

#include "cpu/kernels.h"
#include "cpu/scratch.h"

namespace fsl {
namespace {

using Word = std::uint32_t;
using Words = Vector<Word>;

constexpr Index kColours = 3, kLongestSide = 1 << 14;  // on a longer one, the weights' rounding could overflow a sum
constexpr int kWeightBits = 22;
constexpr Word kHalf = 1 << (kWeightBits - 1);

// The run of inputs that each output mixes, and their weights.
struct Taps {
  Taps(Index inputs, Index outputs) : first(outputs), count(outputs) {
    const double scale = double(inputs) / outputs, reach = max(scale, 1.0), slope = 1 / reach;
    most = 2 * Index(reach) + 3;
    weights = Buffer<Word>(outputs * most);
    for (Index out = 0; out < outputs; ++out) {
      // Volatile, since a product that is fused into the next sum rounds otherwise than Pillow's.
      const volatile double centre = (out + 0.5) * scale;
      const auto height = [&](Index tap) {
        const volatile double distance = (first[out] + tap - centre + 0.5) * slope;
        return max(0.0, 1 - __builtin_fabs(distance));
      };
      first[out] = max(Index(0), Index(centre - reach + 0.5));
      count[out] = min(inputs, Index(centre + reach + 0.5)) - first[out];
      double total = 0;
      for (Index tap = 0; tap < count[out]; ++tap) total += height(tap);
      for (Index tap = 0; tap < count[out]; ++tap)
        weights[out * most + tap] = Word(0.5 + height(tap) / total * (1 << kWeightBits));
    }
  }

  // One output, from input(place) of each of its taps.
  template <class Input>
  FSL_INLINE auto mix(Index out, Input input) const {
    auto sum = input(first[out]) * weights[out * most] + kHalf;
    for (Index tap = 1; tap < count[out]; ++tap) sum += input(first[out] + tap) * weights[out * most + tap];
    return sum >> kWeightBits;
  }

  Buffer<Index> first, count;
  Buffer<Word> weights;
  Index most;
};

// A row is bytes, of which every lane of a word takes one in turn.
void resize_down(View<const std::uint8_t, 3> image, View<std::uint8_t, 3> resized) {
  const Taps taps(image.shape[0], resized.shape[0]);
  const Index bytes = kColours * image.shape[1], block = sizeof(Words);
  for (Index row = 0; row < resized.shape[0]; ++row) {
    if (bytes < block) {
      for (Index i = 0; i < bytes; ++i) resized.at(row)[i] = taps.mix(row, [&](Index y) { return image.at(y)[i]; });
      continue;
    }
    for (Index next = 0; next < bytes; next += block) {
      const Index i = min(next, bytes - block);  // the last block overlaps the one before
      Words packed = {};
      FSL_UNROLL
      for (int shift = 0; shift < 32; shift += 8) {
        const auto input = [&](Index y) FSL_INLINE_LAMBDA { return Words(load(image.at(y) + i)) >> shift & 255; };
        packed |= taps.mix(row, input) << shift;
      }
      store(resized.at(row) + i, Vector<std::uint8_t>(packed));
    }
  }
}

// A strip of rows is transposed, so that a vector holds the same byte of each of its rows.
void resize_across(View<const std::uint8_t, 3> image, View<std::uint8_t, 3> resized) {
  constexpr Index kRows = kLanes<Word>, kBlock = sizeof(Words);
  const Taps taps(image.shape[1], resized.shape[1]);
  const Index height = image.shape[0], bytes = kColours * image.shape[1], new_bytes = kColours * resized.shape[1];
  const Buffer<Words> inputs(round_up(bytes, kBlock)), outputs(round_up(new_bytes, kBlock));
  for (Index top = 0; top < height; top += kRows) {
    const auto row = [&](Index r) { return min(top + r, height - 1); };  // the last is repeated to fill its strip
    across<std::uint8_t>(bytes, [&](Index i, auto lanes) FSL_INLINE_LAMBDA {
      Floats square[kRows];
      for (Index r = 0; r < kRows; ++r) square[r] = Floats(load(image.at(row(r)) + i, lanes));
      transpose(square);
      for (Index byte = 0; byte < kBlock; ++byte) inputs[i + byte] = Words(square[byte / 4]) >> (byte % 4 * 8) & 255;
    });
    for (Index x = 0; x < resized.shape[1]; ++x)
      for (Index c = 0; c < kColours; ++c)
        outputs[kColours * x + c] =
            taps.mix(x, [&](Index from) FSL_INLINE_LAMBDA { return inputs[kColours * from + c]; });
    across<std::uint8_t>(new_bytes, [&](Index i, auto lanes) FSL_INLINE_LAMBDA {
      Floats square[kRows];
      for (Index r = 0; r < kRows; ++r) {
        const Words* four = &outputs[i + 4 * r];
        square[r] = Floats(four[0] | four[1] << 8 | four[2] << 16 | four[3] << 24);
      }
      transpose(square);
      for (Index r = 0; r < kRows; ++r) store(resized.at(row(r)) + i, Vector<std::uint8_t>(square[r]), lanes);
    });
  }
}

// On the calling thread, since callers share out whole images.
void resize(Pool, View<const std::uint8_t, 3> image, View<std::uint8_t, 3> resized) {
  for (int axis = 0; axis < 2; ++axis) {
    require(min(image.shape[axis], resized.shape[axis]) > 0, "an image is empty");
    require(max(image.shape[axis], resized.shape[axis]) <= kLongestSide, "a side is too long");
  }
  require(image.shape[2] == kColours && resized.shape[2] == kColours, "an image must have three channels");
  require(image.stride[1] == kColours && resized.stride[1] == kColours, "a row's pixels must be adjacent");
  if (image.shape[1] == resized.shape[1]) return resize_down(image, resized);
  require(image.shape[0] == resized.shape[0], "only one side may change");
  resize_across(image, resized);
}

}  // namespace
}  // namespace fsl
