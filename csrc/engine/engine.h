// The layers of a frozen network on 16-bit products, as one table for each instruction set. Callers allocate; outputs
// come last. Each row of a product is rounded alone, so a result depends on neither the batch nor the threads.
#pragma once

#include "cpu/kernels.h"

namespace fsl {

using Word = std::uint32_t;  // two 16-bit numbers or four bytes, which one instruction multiplies and adds up

// y = layer_norm(x) weight^T + bias. `weight` is what `pack` made in the same table. Without `gamma` and `beta`,
// x is taken as it is.
struct Linear {
  In<1> gamma, beta;
  double eps;
  View<const Word, 3> weight;
  In<1> bias;
};

// A layer of a convolutional network. Map 0 is the images, and layer i makes map i + 1, of [height,width,channels]:
//   activation(operation(input) + bias + skip)
// A window is `size` pixels a side, and begins `padding` above and to the left of `stride` times its output's place.
struct Layer {
  enum Kind : Index {
    // A convolution in `groups`, on float32 `weight [groups * parts, size * size * inputs, 32]`: a group's outputs
    // are cut into parts of 32, and padded with zeros.
    kExact,
    kRounded,    // the same on `packed`, from `pack` of each group in turn
    kWinograd,   // a convolution of size 3, stride 1 and padding 1, on `packed` from `pack_points` for this `tile`
    kDepthwise,  // on `weight [size,size,channels]`
    kMaxPool,
    kMean,  // of the whole map
    kNorm,  // a layer norm of each pixel: `weight [1,1,channels]` is its gamma, and `bias` its beta
  };
  enum Function : Index {
    kClipped,  // min(c1, max(z, c0 z)), which covers the identity and the ReLUs
    kSmooth,   // the formula at `mlp`
    kSigmoid,
    kHardSigmoid,  // min(1, max(0, z / 6 + 1 / 2))
    kHardSwish,    // z times that
  };
  static constexpr Index kNone = -1;

  Index kind, height, width, channels;
  Index input;
  Index gate;  // a map of one pixel, by which the input's channels are multiplied; or kNone
  Index skip;  // or kNone
  Index size, stride, padding, groups, tile;
  View<const Word, 3> packed;
  In<3> weight;
  // Rounded products measure a window's numbers from these, and `bias` makes up for it. [size * size * inputs] for
  // each group, or with Winograd [inputs].
  In<1> origin;
  In<1> bias;
  double eps;
  Index function;
  In<1> coefficients;
};

// The fields, in the order in which callers give them.
#define FSL_LAYER_FIELDS(x)                                                                                      \
  x.kind, x.height, x.width, x.channels, x.input, x.gate, x.skip, x.size, x.stride, x.padding, x.groups, x.tile, \
      x.packed, x.weight, x.origin, x.bias, x.eps, x.function, x.coefficients

struct Engine {
  // The shape of what `pack` makes of a weight [outputs,inputs].
  void (*packed_shape)(Pool, Index outputs, Index inputs, View<Index, 1> shape);
  // Each row is multiplied by its one of `factors`, which is how LayerScale costs nothing.
  void (*pack)(Pool, In<2> weight, In<1> factors, View<Word, 3> packed);
  // Adds each patch's projection to its token. `images` are [B,H,W,3], the weight's inputs are in that order too, and
  // `colours [3,D]` holds its sums over the pixels.
  void (*embed_patches)(Pool, In<4> images, Index side, View<const Word, 3> weight, In<2> colours, Out<3> tokens);
  void (*linear)(Pool, In<2> x, Linear, bool add, Out<2> y);
  // x += down(activation(up(x)) * values(x)), where `values` shares the norm of `up`, and may have no outputs.
  // activation(z) = z sigmoid(z (c0 + c1 z^2 + c2 z^4 + c3 z^6)), with z^2 held under 36.
  void (*mlp)(Pool, Linear up, Linear values, In<1> coefficients, Linear down, Out<2> x);
  // Tokens are [B,N,heads * width], and the queries are those of the first tokens. `rotation [N,2,width]` may have
  // no rows. It holds each channel's factors on itself and on its partner, which is its neighbour or, with `halves`,
  // half the width away.
  void (*attention)(Pool, In<3> queries, In<3> keys, In<3> values, Index heads, double scale, In<3> rotation,
                    bool halves, Out<3> y);
  void (*layer_norm)(Pool, In<2> x, In<1> gamma, In<1> beta, double eps, Out<2> y);
  // Filters [outputs,3,3,inputs] at the (tile + 2)^2 points of Winograd's method, for a tile of 2 or 4. `packed` has
  // that many times the first size that `packed_shape` gives.
  void (*pack_points)(Pool, In<4> filters, In<1> factors, Index tile, View<Word, 3> packed);
  // Runs the layers on images [B,H,W,C], and fills each of `maps` with the one that `wanted` numbers.
  void (*network)(Pool, In<4> images, List<Layer> layers, View<const Index, 1> wanted, List<Out<4>> maps);

  template <class Visit>
  void for_each(Visit visit) const {
    visit("packed_shape", packed_shape);
    visit("pack", pack);
    visit("embed_patches", embed_patches);
    visit("linear", linear);
    visit("mlp", mlp);
    visit("attention", attention);
    visit("layer_norm", layer_norm);
    visit("pack_points", pack_points);
    visit("network", network);
  }
};

struct EngineBuild {
  const char* name;
  bool usable;  // on this CPU
  const Engine* engine;
};

// Fastest first.
List<EngineBuild> engine_builds();

}  // namespace fsl
