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

  template <class Visit>
  void for_each(Visit visit) const {
    visit("packed_shape", packed_shape);
    visit("pack", pack);
    visit("embed_patches", embed_patches);
    visit("linear", linear);
    visit("mlp", mlp);
    visit("attention", attention);
    visit("layer_norm", layer_norm);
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
