#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "engine/engine.h"

namespace fsl {

extern const Engine amx_bfloat16_engine, amx_engine, zen_engine, vnni_engine, avx512_engine, avx2_engine,
    baseline_engine, neon_engine;

namespace {

#if defined(__x86_64__)
bool may_use_amx() {
#if defined(__linux__)
  constexpr unsigned kBfloat16 = 1 << 22, kTiles = 1 << 24, kBytes = 1 << 25, kAll = kBfloat16 | kTiles | kBytes;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, features;
  return __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features & kAll) == kAll &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<EngineBuild> find_builds() {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni"), amx = vnni && may_use_amx();
  return {
      {"amx_bfloat16", amx, &amx_bfloat16_engine},
      {"amx", amx, &amx_engine},
      {"zen", vnni && __builtin_cpu_is("amd"), &zen_engine},
      {"vnni", vnni, &vnni_engine},
      {"avx512", avx512, &avx512_engine},
      {"avx2", avx2, &avx2_engine},
      {"baseline", true, &baseline_engine},
  };
}
#elif defined(__aarch64__) && defined(__linux__)
// Without the dot product, NEON multiplies integers no faster than floats, and PyTorch is the better choice.
std::vector<EngineBuild> find_builds() { return {{"neon", (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0, &neon_engine}}; }
#else
std::vector<EngineBuild> find_builds() { return {}; }
#endif

}  // namespace

List<EngineBuild> engine_builds() {
  static const std::vector<EngineBuild> builds = find_builds();
  return {builds.data(), Index(builds.size())};
}

}  // namespace fsl
