// Vectors of FSL_VECTOR_BYTES in GCC's and Clang's vector extensions, so that one source serves every instruction set.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "view.h"

#define FSL_INLINE_LAMBDA __attribute__((always_inline))
#define FSL_UNROLL _Pragma("GCC unroll 16")
#define FSL_ROLLED _Pragma("GCC unroll 1")

namespace fsl {
namespace {

template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));
};

template <class T>
using Vector = typename VectorOf<T, FSL_VECTOR_BYTES>::Type;
using Floats = Vector<float>;

template <class T>
constexpr Index kLanes = FSL_VECTOR_BYTES / sizeof(T);

constexpr Index kCacheLineFloats = 16;
constexpr float kNormFloor = 1e-12f;  // unit(x) = x / max(|x|, kNormFloor)

// When either is NaN, both return their second argument.
template <class T>
FSL_INLINE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
FSL_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

FSL_INLINE Index ceil_div(Index n, Index d) { return (n + d - 1) / d; }
FSL_INLINE Index round_up(Index n, Index d) { return ceil_div(n, d) * d; }

// The lanes of a load or store: all of them, or the first few. A partial load fills the rest with zeros.
struct Whole {};
struct Partial {
  Index lanes;
};

template <class T>
FSL_INLINE Vector<T> load(const T* from, Whole = {}) {
  Vector<T> v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
FSL_INLINE Vector<T> load(const T* from, Partial part) {
  T padded[kLanes<T>] = {};
  __builtin_memcpy(padded, from, part.lanes * sizeof(T));
  return load(padded);
}

#if defined(__AVX512F__)
FSL_INLINE Floats load(const float* from, Partial part) { return _mm512_maskz_loadu_ps((1 << part.lanes) - 1, from); }
#elif defined(__AVX2__) && FSL_VECTOR_BYTES == 32 && !defined(FSL_ADDRESS_SANITIZER)  // which checks no masked load
FSL_INLINE Floats load(const float* from, Partial part) {
  return _mm256_maskload_ps(from, __m256i(Vector<int>{0, 1, 2, 3, 4, 5, 6, 7} < int(part.lanes)));
}
#endif

template <class T>
FSL_INLINE void store(T* to, Vector<T> v, Whole = {}) {
  __builtin_memcpy(to, &v, sizeof v);
}

template <class T>
FSL_INLINE void store(T* to, Vector<T> v, Partial part) {
  __builtin_memcpy(to, &v, part.lanes * sizeof(T));
}

#if defined(__AVX512F__)
FSL_INLINE void store(float* to, Floats v, Partial part) { _mm512_mask_storeu_ps(to, (1 << part.lanes) - 1, v); }
#endif

// For a loaded vector that is used twice. GCC would fold the load into both uses, and loads are the scarcer resource.
template <class V>
FSL_INLINE V in_register(V v) {
#if defined(__AVX512F__) || (defined(__AVX__) && FSL_VECTOR_BYTES == 32)
  asm("" : "+v"(v));
#endif
  return v;
}

// Calls step(offset, lanes) for each vector of a row of n elements.
template <class T, class Step>
FSL_INLINE void across(Index n, Step step) {
  Index i = 0;
  for (; i + kLanes<T> <= n; i += kLanes<T>) step(i, Whole{});
  if (i < n) step(i, Partial{n - i});
}

// Likewise, with a call of fetch(offset) for each whole cache line.
template <class Step, class Fetch>
FSL_INLINE void across_lines(Index n, Step step, Fetch fetch) {
  Index line = 0;
  for (; line + kCacheLineFloats <= n; line += kCacheLineFloats) {
    fetch(line);
    FSL_UNROLL
    for (Index i = 0; i < kCacheLineFloats; i += kLanes<float>) step(line + i, Whole{});
  }
  across<float>(n - line, [&](Index i, auto lanes) FSL_INLINE_LAMBDA { step(line + i, lanes); });
}

// Calls body.operator()<n>() for a run-time n in 1..Most, so that a tile's accumulators can stay in registers.
template <int Most, class Body>
FSL_INLINE void with_constant(Index n, Body body) {
  if constexpr (Most > 1)
    if (n < Most) return with_constant<Most - 1>(n, body);
  body.template operator()<Most>();
}

// The lanes of the lower or upper halves of a and b, in turns.
template <int Half, int... Lanes>
FSL_INLINE Floats interleave(Floats a, Floats b) {
  constexpr int kAll = kLanes<float>, kDone = sizeof...(Lanes);
  if constexpr (kDone < kAll) return interleave<Half, Lanes..., (Half * kAll + kDone) / 2 + kDone % 2 * kAll>(a, b);
#ifdef __clang__
  else
    return __builtin_shufflevector(a, b, Lanes...);
#else
  else
    return __builtin_shuffle(a, b, Vector<int>{Lanes...});
#endif
}

FSL_INLINE void transpose(Floats (&square)[kLanes<float>]) {
  constexpr int kHalf = kLanes<float> / 2;
  FSL_UNROLL
  for (int done = 1; done < kLanes<float>; done *= 2) {
    Floats mixed[kLanes<float>];
    FSL_UNROLL
    for (int r = 0; r < kHalf; ++r) {
      mixed[2 * r] = interleave<0>(square[r], square[r + kHalf]);
      mixed[2 * r + 1] = interleave<1>(square[r], square[r + kHalf]);
    }
    FSL_UNROLL
    for (int r = 0; r < kLanes<float>; ++r) square[r] = mixed[r];
  }
}

// Adds halves of v together until `Lanes` lanes are left.
template <int Lanes, class V>
FSL_INLINE auto fold(V v) {
  if constexpr (sizeof v <= Lanes * sizeof v[0]) {
    return v;
  } else {
    typename VectorOf<decltype(v[0] + v[1]), sizeof v / 2>::Type halves[2];
    __builtin_memcpy(halves, &v, sizeof v);
    return fold<Lanes>(halves[0] + halves[1]);
  }
}

template <class V>
FSL_INLINE auto sum_lanes(V v) {
  const auto pair = fold<2>(v);
  return pair[0] + pair[1];
}

// The sum of term(offset, lanes) over the vectors of a row of n elements.
template <class T, class Term>
FSL_INLINE T sum_across(Index n, Term term) {
  constexpr int kChains = 4;  // hides the latency of a multiply-add
  Vector<T> sums[kChains] = {};
  Index done = 0;
  for (; done + kChains * kLanes<T> <= n; done += kChains * kLanes<T>) {
    FSL_UNROLL
    for (int j = 0; j < kChains; ++j) sums[j] += term(done + j * kLanes<T>, Whole{});
  }
  across<T>(n - done, [&](Index i, auto lanes) FSL_INLINE_LAMBDA { sums[0] += term(done + i, lanes); });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class T>
[[gnu::noinline]] T dot(const T* a, const T* b, Index n) {
  const Index whole = n - n % kLanes<T>;
  T total = sum_across<T>(whole, [=](Index i, auto) { return load(a + i) * load(b + i); });
  for (Index i = whole; i < n; ++i) total += a[i] * b[i];
  return total;
}

// to += factor * from
template <class T>
[[gnu::noinline]] void add_scaled(T* to, T factor, const T* from, Index n) {
  Index i = 0;
  for (; i + kLanes<T> <= n; i += kLanes<T>) store(to + i, load(to + i) + factor * load(from + i));
  for (; i < n; ++i) to[i] += factor * from[i];
}

}  // namespace
}  // namespace fsl
