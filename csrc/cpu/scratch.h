// Memory that a kernel owns. All of it but the workspace starts as zeros.
#pragma once

#include <new>
#ifdef FSL_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

#include "checks.h"
#include "cpu/pages.h"
#include "cpu/simd.h"

namespace fsl {
namespace {

template <class T>
FSL_INLINE T&& moved(T& value) {
  return static_cast<T&&>(value);
}

// Starts on a cache line. It aligns by hand, since an aligned allocation takes several times longer than a plain one.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index size = 0) : size_(size) {
    if (!size) return;
    if (size < 0 || size > (PTRDIFF_MAX - kAlignment) / Index(sizeof(T))) refuse("a size is negative or too large");
    block_ = ::operator new(size * sizeof(T) + kAlignment);
    data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<std::intptr_t>(block_), kAlignment));
    for (Index i = 0; i < size; ++i) new (data_ + i) T();
#ifdef FSL_ADDRESS_SANITIZER  // the slack on either side would hide overruns
    char *start = static_cast<char*>(block_), *end = reinterpret_cast<char*>(data_ + size);
    const Index before = reinterpret_cast<char*>(data_) - start;
    __asan_poison_memory_region(start, before);
    __asan_poison_memory_region(end, kAlignment - before);
#endif
  }
  Buffer(Buffer&& other) noexcept : block_(other.block_), data_(other.data_), size_(other.size_) {
    other.block_ = nullptr, other.size_ = 0;
  }
  Buffer& operator=(Buffer&& other) noexcept {
    this->~Buffer();
    return *new (this) Buffer(moved(other));
  }
  ~Buffer() {
    for (Index i = 0; i < size_; ++i) data_[i].~T();
    ::operator delete(block_);
  }

  Index size() const { return size_; }
  T* data() const { return data_; }
  T& operator[](Index i) const { return data_[i]; }

 private:
  static constexpr Index kAlignment = 64;
  void* block_ = nullptr;
  T* data_ = nullptr;
  Index size_;
};

// Megabytes that are written before they are read. The thread keeps them for its next call, which replaces them:
// faulting in fresh pages would take a small convolution as long as its products. Each `Use` has its own.
template <class Use = void>
inline float* workspace(Index floats) {
  thread_local Buffer<float> kept;
#ifdef FSL_ADDRESS_SANITIZER  // a larger one would hide overruns
  kept = Buffer<float>();
#endif
  if (kept.size() < floats) kept = Buffer<float>(floats);
  return kept.data();
}

// For a dense output that nothing has touched yet.
inline void advise_huge_pages(View<float, 4> output) {
  fsl::advise_huge_pages(output.data,
                         output.shape[0] * output.shape[1] * output.shape[2] * output.shape[3] * sizeof(float));
}

// Rows are padded with zeros to whole pairs of vectors, so that products need no code for ragged edges.
template <class T>
class Matrix {
 public:
  Matrix() : Matrix(0, 0) {}
  Matrix(Index rows, Index columns)
      : rows(rows), columns(columns), stride(stride_for(columns)), cells_(rows * stride) {}

  T* operator[](Index row) const { return cells_.data() + row * stride; }

  Index rows, columns;  // may be lowered, to work on a part
  Index stride;

 private:
  // Rows a multiple of 1 KiB apart would compete for the same few sets of the cache.
  static Index stride_for(Index columns) {
    const Index padded = round_up(columns, 2 * kLanes<T>);
    return padded * sizeof(T) % 1024 ? padded : padded + 128 / sizeof(T);
  }

  Buffer<T> cells_;
};

// Memory that will be needed next. A product asks for a little of it before each tile, so that it arrives while the
// arithmetic runs.
class Prefetch {
 public:
  explicit Prefetch(Index most_floats = 0) : chunks_(most_floats / kChunk) {}

  void add(const float* start, Index floats) {
    for (Index i = 0; i < floats && added_ < chunks_.size(); i += kChunk) chunks_[added_++] = start + i;
  }

  FSL_INLINE void advance() {
    if (fetched_ == added_) return;
    const float* chunk = chunks_[fetched_++];
    FSL_UNROLL
    for (Index i = 0; i < kChunk; i += kCacheLineFloats) __builtin_prefetch(chunk + i, 0, 2);
  }

  // The start of the next `bytes`, for a long loop to fetch line by line; or `otherwise`, once all is fetched.
  FSL_INLINE const void* take(Index bytes, const void* otherwise) {
    if (fetched_ == added_) return otherwise;
    const float* chunk = chunks_[fetched_];
    fetched_ = min(added_, fetched_ + ceil_div(bytes, kChunk * sizeof(float)));
    return chunk;
  }

 private:
  static constexpr Index kChunk = 16 * kCacheLineFloats;
  Buffer<const float*> chunks_;
  Index added_ = 0, fetched_ = 0;
};

// One of `parts` nearly equal pieces of 0..count-1.
struct Range {
  Range(Index count, Index part, Index parts) : begin(count * part / parts), end(count * (part + 1) / parts) {}
  static Range of(Index begin, Index end) {
    Range range(end, 0, 1);
    range.begin = begin;
    return range;
  }
  Index size() const { return end - begin; }
  bool holds(Index i) const { return begin <= i && i < end; }

  Index begin, end;
};

// Into how many pieces, at most `most`, to cut each of `jobs`, so that threads which finish early find more to do.
inline Index pieces_for(int threads, Index jobs, Index most) {
  return max<Index>(1, min(most, threads > 1 ? ceil_div(4 * threads, max<Index>(1, jobs)) : 1));
}

}  // namespace
}  // namespace fsl
