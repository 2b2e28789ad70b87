// AMX's instructions as Intel's manual defines them, for tiles of 16 rows of 64 bytes. No emulator here has them.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbssd
#undef _tile_dpbf16ps
#define _tile_loadconfig emulated_amx::configure
#define _tile_release emulated_amx::release
#define _tile_zero emulated_amx::zero
#define _tile_loadd emulated_amx::load
#define _tile_stored emulated_amx::store
#define _tile_dpbssd emulated_amx::multiply_bytes
#define _tile_dpbf16ps emulated_amx::multiply_bfloat16

namespace emulated_amx {

struct Tile {
  unsigned char rows[16][64];
};
inline thread_local Tile tiles[8];
inline thread_local bool configured = false;

// The hardware faults on a thread that has not shaped its tiles.
inline Tile& tile(int number) {
  if (!configured || number < 0 || number > 7) std::abort();
  return tiles[number];
}

inline void configure(const void* shapes) {
  unsigned char wanted[64] = {1};
  for (int i = 0; i < 8; ++i) wanted[16 + 2 * i] = 64, wanted[48 + i] = 16;
  if (std::memcmp(shapes, wanted, 64)) std::abort();
  configured = true;
}
inline void release() { configured = false; }
inline void zero(int number) { tile(number) = {}; }

inline void load(int number, const void* from, long stride) {
  for (int r = 0; r < 16; ++r) std::memcpy(tile(number).rows[r], static_cast<const char*>(from) + r * stride, 64);
}
inline void store(int number, void* to, long stride) {
  for (int r = 0; r < 16; ++r) std::memcpy(static_cast<char*>(to) + r * stride, tile(number).rows[r], 64);
}

// c[m][n] += the products of the numbers in the words a[m][k] and b[k][n]
template <class Sum, class Number, class Widen>
[[gnu::no_sanitize("address", "undefined")]] void multiply(int c, int a, int b, Widen widen) {
  constexpr int kInWord = 4 / sizeof(Number);
  if (c == a || c == b || a == b) std::abort();
  Sum sums[16][16];
  Number left[16][16][kInWord], right[16][16][kInWord];
  std::memcpy(sums, &tile(c), 1024), std::memcpy(left, &tile(a), 1024), std::memcpy(right, &tile(b), 1024);
  for (int m = 0; m < 16; ++m)
    for (int k = 0; k < 16; ++k)
      for (int n = 0; n < 16; ++n)
        for (int i = 0; i < kInWord; ++i) sums[m][n] += widen(left[m][k][i]) * widen(right[k][n][i]);
  std::memcpy(&tile(c), sums, 1024);
}

inline void multiply_bytes(int c, int a, int b) {
  multiply<std::uint32_t, std::int8_t>(c, a, b, [](std::int8_t x) { return std::int32_t(x); });
}
inline void multiply_bfloat16(int c, int a, int b) {
  multiply<float, std::uint16_t>(c, a, b, [](std::uint32_t x) { return __builtin_bit_cast(float, x << 16); });
}

}  // namespace emulated_amx
