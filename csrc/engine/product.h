// The one matrix product of the engine, over the rounding and the tile that this build has.
#pragma once

#if defined(FSL_BFLOAT16)
#include "engine/bfloat16.h"
#elif defined(FSL_BYTES)
#include "engine/bytes.h"
#else
#include "engine/pairs.h"
#endif

namespace fsl {
namespace {

constexpr Index kRowsAtOnce = 8;

// How a depth is cut into equal blocks. The last is padded with zeros.
struct Depth {
  explicit Depth(Index size)
      : size(size),
        blocks(ceil_div(size, kBlockDepth)),
        each(round_up(ceil_div(size, max<Index>(1, blocks)), kDepthUnit)) {
    require(size > 0, "a product needs at least one input");
  }
  Index words() const { return each / 2; }
  Index block_words() const { return kHeaderWords + words() * kPanel; }
  Index panel_words() const { return blocks * block_words(); }

  Index size, blocks, each;
};

// Parts of the thread's workspace, each starting on a cache line. Sizes are summed first, and then handed out.
template <int Count>
class Workspace {
 public:
  explicit Workspace(const Index (&sizes)[Count]) {
    Index total = 0;
    for (int i = 0; i < Count; ++i) starts_[i] = total, total += round_up(sizes[i], kCacheLineFloats);
    memory_ = workspace(total);
  }
  float* floats(int part) const { return memory_ + starts_[part]; }
  Word* words(int part) const { return reinterpret_cast<Word*>(floats(part)); }

 private:
  Index starts_[Count];
  float* memory_;
};

// The left factor: [blocks][rows][kRowWords]. AMX reads whole tiles, so there is room for them.
struct Rounded {
  static Index size(Depth depth, Index rows) { return depth.blocks * round_up(rows, kTileHeight) * kRowWords; }

  Word* at(Index block, Index row) const { return data + (block * round_up(rows, kTileHeight) + row) * kRowWords; }

  // Rounds all the rows. source(row, place) gives one's numbers, which it may write to the `place`-th of kRowsAtOnce
  // spare rows.
  template <class Source>
  FSL_INLINE void fill(Source source) const {
    for (Index first = 0; first < rows; first += kRowsAtOnce) {
      const Index count = min(kRowsAtOnce, rows - first);
      const float* x[kRowsAtOnce];
      for (Index place = 0; place < count; ++place) x[place] = source(first + place, place);
      round_rows(x, first, count, kRowWords);
    }
  }

  // Step by step over several rows, since each step of one row must wait for the last. They go `apart` words apart.
  [[gnu::noinline]] void round_rows(const float* const* x, Index first_row, Index count, Index apart) const {
    for (Index block = 0, first = 0; block < depth.blocks; ++block, first += depth.each) {
      const Index n = min(depth.each, depth.size - first), each = depth.each;
      Word* const to = at(block, first_row);
      float steps[kRowsAtOnce];
      for (Index r = 0; r < count; ++r) steps[r] = step_for(x[r] + first, n);
      for (Index r = 0; r < count; ++r) round_row(x[r] + first, n, each, steps[r], to + r * apart);
      for (Index r = 0; r < count; ++r) to[r * apart + kOffset] = offset_for(to + r * apart, each / 2);
    }
  }

  void scale(Index row, float factor) const {
    for (Index block = 0; block < depth.blocks; ++block) set_step(at(block, row), factor * step_of(at(block, row)));
  }

  Depth depth;
  Index rows;
  Word* data;
};

// Makes a panel of the right factor from up to kPanel rounded rows. The other columns are zeros.
[[gnu::noinline]] void transpose_into(Word* panel, const Rounded& columns) {
  const Index words = columns.depth.words();
  for (Index block = 0; block < columns.depth.blocks; ++block, panel += columns.depth.block_words()) {
    const Word* rows = columns.at(block, 0);
    for (Index j = 0; j < kPanel; ++j) {
      panel[j] = j < columns.rows ? rows[j * kRowWords + kStep] : 0;
      panel[kPanel + j] = j < columns.rows ? rows[j * kRowWords + kOffset] : 0;
    }
    for (Index first = 0; first < kPanel; first += kWidth)
      for (Index k = 0; k < words; k += kWidth) {
        Floats square[kWidth];
        FSL_UNROLL
        for (int j = 0; j < kWidth; ++j)
          square[j] = first + j < columns.rows ? Floats(load(rows + (first + j) * kRowWords + k)) : Floats{};
        transpose(square);
        FSL_UNROLL
        for (int i = 0; i < kWidth; ++i)
          if (k + i < words) store(panel + kHeaderWords + (k + i) * kPanel + first, Words(square[i]));
      }
  }
}

// sums [rows,kPanel] = left * panel. Meanwhile it fetches what follows the panel in memory. With one of the
// `Vectors`, the second half of the columns may be left out.
template <int Vectors = 2>
[[gnu::noinline]] void multiply(const Rounded& left, const Word* panel, float* sums, Index stride) {
  const Index words = left.depth.words(), block_words = left.depth.block_words(), rows = left.rows;
  const Index bytes_a_word = ceil_div(block_words * sizeof(Word), words * ceil_div(rows, kTileHeight));
  for (Index block = 0; block < left.depth.blocks; ++block, panel += block_words) {
    Ahead ahead{reinterpret_cast<std::uintptr_t>(panel + block_words), bytes_a_word};
    for (Index first = 0; first < rows; first += kTileHeight) {
      const Word* tile = left.at(block, first);
      multiply_tile<Vectors>(
          tile, rows - first, panel, words, ahead, [&](Index r, int v, Floats whole) FSL_INLINE_LAMBDA {
            float* to = sums + (first + r) * stride + v * kWidth;
            // Always one multiply-add. Given a choice, the compiler fuses it for some heights of tile and not for
            // others.
            const Floats before = in_register(block ? load(to) : Floats{});
            store(to, before + whole * step_of(tile + r * kRowWords) * Floats(load(panel + v * kWidth)));
          });
    }
  }
}

// Calls body(rows) for runs of whole tiles, so many that the threads finish together. The longer a run, the less often
// the weights are read; `most` keeps what it works on in the second cache.
template <class Body>
FSL_INLINE void for_row_runs(Pool pool, Index count, Index most, const Body& body) {
  const Index tiles = ceil_div(count, kTileHeight);
  const Index runs = min(tiles, round_up(ceil_div(count, most), max(1, pool.threads)));
  parallel_for(pool, runs, [&](Index run) {
    Range rows(tiles, run, runs);
    rows.begin *= kTileHeight, rows.end = min(count, rows.end * kTileHeight);
    [[maybe_unused]] const Multiplier multiplier;
    body(rows);
  });
}

// Calls put(row, column, lanes) for each vector of a panel that lies within `columns`.
template <class Put>
FSL_INLINE void across_panel(Index rows, Index panel, Index columns, Put put) {
  across<float>(min(kPanel, columns - panel * kPanel), [&](Index j, auto lanes) FSL_INLINE_LAMBDA {
    for (Index r = 0; r < rows; ++r) put(r, j, lanes);
  });
}

inline void require_packed(const char* name, View<const Word, 3> weight, Index outputs, Depth depth) {
  require_shape(name, weight, {ceil_div(outputs, kPanel), depth.blocks, depth.block_words()});
  require(!outputs || weight.stride[1] == depth.block_words(), "a packed weight must be contiguous");
}

}  // namespace
}  // namespace fsl
