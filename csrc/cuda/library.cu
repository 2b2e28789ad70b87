// The library _fsl_fast_cuda. Its one entry point is plain C, so it serves every version of Python and of torch, and
// the tests' emulator runs this very file.
#include <cstdio>
#include <stdexcept>
#include <tuple>

// The checks are FSL_INLINE, which nvcc takes to mean that a kernel may call them. Only the host does.
#pragma nv_diag_suppress 20011
#include "checks.h"
#pragma nv_diag_default 20011
#include "cuda/logistic_logits.cuh"
#include "cuda/prototype_logits_backward.cuh"
#include "cuda/sgd_logits.cuh"
#include "cuda/transduce.cuh"
#include "cuda/words.cuh"

namespace fsl {
namespace {

// Fails unless the driver is new enough for this build, and the build holds code for the device.
void probe(Context& context) {
  cudaFuncAttributes attributes;
  succeed(cudaSetDevice(context.device));
  succeed(cudaFuncGetAttributes(&attributes, run<PrototypeBackwardJob>));
}

// The words are the device, the stream, the op's arguments and, if one was asked for, the workspace.
template <class... Arguments>
Index call(void (*op)(Context&, Arguments...), Words words) {
  Context context{int(words.take<Index>()), reinterpret_cast<cudaStream_t>(words.take<Index>()), {}};
  const std::tuple<Context&, Arguments...> arguments{context, words.take<Arguments>()...};
  if (!words.exhausted()) context.workspace = words.take<View<double, 1>>();
  require(words.exhausted(), "too many arguments");
  std::apply(op, arguments);
  return context.workspace_wanted;
}

Index call(const char* name, Words words) {
  if (!std::strcmp(name, "prototype_logits")) return call(prototype_logits, words);
  if (!std::strcmp(name, "prototype_logits_backward")) return call(prototype_logits_backward, words);
  if (!std::strcmp(name, "transduce")) return call(transduce, words);
  if (!std::strcmp(name, "logistic_logits")) return call(logistic_logits, words);
  if (!std::strcmp(name, "sgd_logits")) return call(sgd_logits, words);
  if (!std::strcmp(name, "probe")) return call(probe, words);
  refuse("there is no such kernel");
}

thread_local char message[256];

}  // namespace
}  // namespace fsl

// Returns 0 once the kernel is queued, or the number of doubles of workspace to call again with.
// After -1 (a bad argument) or -2 (CUDA's error), fsl_message tells why.
extern "C" __attribute__((visibility("default"))) fsl::Index fsl_launch(const char* name, const fsl::Index* words,
                                                                        fsl::Index count) {
  try {
    return fsl::call(name, {words, count});
  } catch (const std::exception& error) {
    std::snprintf(fsl::message, sizeof fsl::message, "%s", error.what());
    return dynamic_cast<const std::invalid_argument*>(&error) ? -1 : -2;
  }
}

extern "C" __attribute__((visibility("default"))) const char* fsl_message() { return fsl::message; }
