// Compiled once for each build in CMakeLists.txt, under the rules of cpu/kernels.cpp.
#include "engine/engine.h"

#include "engine/attention.h"
#include "engine/embed_patches.h"
#include "engine/linear.h"
#include "engine/network.h"
#include "engine/pack.h"

namespace fsl {

extern const Engine FSL_TABLE = {
    .packed_shape = packed_shape,
    .pack = pack,
    .embed_patches = embed_patches,
    .linear = linear,
    .mlp = mlp,
    .attention = attention,
    .layer_norm = layer_norm,
    .pack_points = pack_points,
    .network = network,
};

}  // namespace fsl
