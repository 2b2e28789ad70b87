// Products of 16-bit integers, two to a word: x86 from SSE2 to VNNI.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "engine/rounding.h"

namespace fsl {
namespace {

constexpr Index kDepthUnit = kWidth;

// By Cauchy and Schwarz, the product of two rows of this norm fits 32 bits, whatever they hold.
constexpr float kLargestNorm = 46000;

// Most cores add in more pipes than they multiply in, and there Winograd's inner product (1968) pays:
//   a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1,
// where the last two terms belong to one factor each. It is exact, since sums wrap around, but each number must leave a
// bit free. FSL_WINOGRAD is the size of the groups of words whose first two are taken so. With VNNI, a third word that
// is multiplied plainly keeps all four of a Zen's pipes busy.
#ifdef FSL_WINOGRAD
constexpr Index kGroupWords = FSL_WINOGRAD;
constexpr float kLargestNumber = 16383;
#else
constexpr Index kGroupWords = 0;
constexpr float kLargestNumber = 32767;
#endif
constexpr int kTileHeight = FSL_VECTOR_BYTES == 64 ? 8 : kGroupWords ? 4 : 6;

struct Multiplier {};  // AMX alone must be set up

// sums + a.low * b.low + a.high * b.high. In assembly, GCC keeps a tile in its registers.
FSL_INLINE Words add_products(Words sums, Words a, Words b) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#elif defined(__AVX512BW__) || (defined(__AVX2__) && FSL_VECTOR_BYTES == 32)
  Words products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  return sums;
#elif defined(__SSE2__) && FSL_VECTOR_BYTES == 16
  return sums + Words(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return sums + Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16)) + Words((Ints(a) >> 16) * (Ints(b) >> 16));
#endif
}

// add_products of (a + b) and (c + d), each a sum of 16-bit halves
FSL_INLINE Words add_products_of_sums(Words sums, Words a, Words b, Words c, Words d) {
#if defined(__AVX2__) && FSL_VECTOR_BYTES == 32  // GCC would want a 17th register
  Words first, second;
  asm("vpaddw %4, %3, %1\n\tvpaddw %6, %5, %2\n\tvpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0"
      : "+v"(sums), "=&v"(first), "=&v"(second)
      : "v"(a), "v"(b), "v"(c), "v"(d));
  return sums;
#else
  using Halves = Vector<std::uint16_t>;
  return add_products(sums, Words(Halves(a) + Halves(b)), Words(Halves(c) + Halves(d)));
#endif
}

FSL_INLINE float step_for(const float* x, Index n) {
  const Extent extent = extent_of(x, n);
  return usable_step(max(extent.largest * (1 / kLargestNumber), extent.norm * (1 / kLargestNorm)));
}

// Rounds n numbers into a row of `depth`, which is a multiple of kDepthUnit.
FSL_INLINE void round_row(const float* x, Index n, Index depth, float step, Word* row) {
  const float factor = 1 / step;
  across_padded(x, n, depth, [&](Index i, Floats v) FSL_INLINE_LAMBDA {
    const Shorts rounded = __builtin_convertvector(Words(v * factor + kRounder), Shorts);
    __builtin_memcpy(row + i / 2, &rounded, sizeof rounded);
  });
  set_step(row, step);
}

// The sum of a0 a1 over a rounded row's whole groups.
FSL_INLINE Word offset_for(const Word* row, Index words) {
  if constexpr (kGroupWords) {
    static constexpr struct Firsts {
      std::int32_t places[kStep];  // at a group's first word, that of its last; elsewhere past any row
      constexpr Firsts() {
        for (int i = 0; i < kStep; ++i) places[i] = i % (kGroupWords + !kGroupWords) ? kStep : i + kGroupWords - 1;
      }
    } kFirsts;
    Words sums = {};
    for (Index i = 0; i < words; i += kWidth) {
      const Words firsts = load(row + i) & Words(load(kFirsts.places + i) < std::int32_t(words));
      sums += add_products(Words{}, firsts, load(row + i + 1));
    }
    return sum_lanes(sums);
  }
  return 0;
}

// Calls put(row, vector, sums) for up to kTileHeight rows of `left` times a block of the right factor.
// Registers: 16 sums, 4 of the right, 2 broadcasts and 2 spare; with AVX2, 8 sums and the same.
template <int Vectors, class Put>
FSL_INLINE void multiply_tile(const Word* left, Index rows, const Word* block, Index words, Ahead& ahead, Put put) {
  with_constant<kTileHeight>(rows, [&]<int Rows>() FSL_INLINE_LAMBDA {
    Words sums[Rows][2];
    FSL_UNROLL
    for (int i = 0; i < 2 * Rows; ++i)
      sums[i / 2][i % 2] =
          kGroupWords ? -load(block + kPanel + i % 2 * kWidth) - left[i / 2 * kRowWords + kOffset] : Words{};
    const Word *a = left, *b = block + kHeaderWords, *const end = left + words;
    const auto plain_word = [&]() FSL_INLINE_LAMBDA {
      const Words columns[2] = {load(b), load(b + kWidth)};
      FSL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words pair = Words{} + a[r * kRowWords];
        sums[r][0] = add_products(sums[r][0], pair, columns[0]);
        if (Vectors == 2) sums[r][1] = add_products(sums[r][1], pair, columns[1]);
      }
      a += 1, b += kPanel;
    };
    const auto two_winograd_words = [&]() FSL_INLINE_LAMBDA {
      const Words columns[4] = {in_register(load(b)), in_register(load(b + kWidth)), in_register(load(b + kPanel)),
                                in_register(load(b + kPanel + kWidth))};
      FSL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words first = Words{} + a[r * kRowWords], second = Words{} + a[r * kRowWords + 1];
        sums[r][0] = add_products_of_sums(sums[r][0], first, columns[2], second, columns[0]);
        if (Vectors == 2) sums[r][1] = add_products_of_sums(sums[r][1], first, columns[3], second, columns[1]);
      }
      a += 2, b += 2 * kPanel;
    };
    Ahead next = ahead;
    if constexpr (kGroupWords) {
      while (a + kGroupWords <= end) {
        next.fetch(kGroupWords), two_winograd_words();
        if constexpr (kGroupWords == 3) plain_word();
      }
      FSL_ROLLED
      while (kGroupWords == 3 && a < end) plain_word();
    } else {
      while (a < end) next.fetch(2), plain_word(), plain_word();
    }
    ahead = next;
    FSL_UNROLL
    for (int i = 0; i < 2 * Rows; i += 3 - Vectors)
      put(i / 2, i % 2, __builtin_convertvector(Ints(sums[i / 2][i % 2]), Floats));
  });
}

}  // namespace
}  // namespace fsl
