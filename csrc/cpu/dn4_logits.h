// The top k are kept as the product runs, so no similarity is ever stored. Query descriptors lie across the lanes,
// where a chain of min and max sorts all of them at once without a branch. The support is read where it lies.
#pragma once

#include "checks.h"
#include "cpu/classes.h"
#include "cpu/dn4_logits_screen.h"

namespace fsl {
namespace {

constexpr Index kPanel = 2 * kLanes<float>;     // query descriptors in a tile
constexpr Index kTaskDescriptors = 512;         // the fewest query descriptors that share one reading of the support
constexpr Index kTaskFloats = 1 << 17;          // more do, up to this size
constexpr Index kSupportBlockFloats = 1 << 15;  // support that stays in the second-level cache meanwhile
constexpr Index kChannelSpan = 256;             // the longest float32 sum

// NaN for a descriptor that is not finite.
inline float inverse_norm(const float* x, Index channels) {
  const float square = dot(x, x, channels);
  return 1 / max(kNormFloor, __builtin_sqrtf(square)) + 0 * square;
}

// One rank of the ranking, for a vector of query descriptors.
struct Rank {
  Floats cosine;
  Ints name;
};

// Passes the candidates down `ranks[0..k-1]`: each rank keeps the best that it sees, and hands on the others.
template <bool Named>
FSL_INLINE void rank_candidates(Floats (&cosines)[kTileRows], const Descriptor* support, Rank* ranks, Index k) {
  Ints names[kTileRows];
  FSL_UNROLL
  for (int r = 0; r < kTileRows; ++r) names[r] = Ints{} + support[r].name;
  const auto visit = [&](Rank& rank) FSL_INLINE_LAMBDA {
    Rank best = rank;
    FSL_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      const Floats candidate = cosines[r];
      if constexpr (Named) {
        const Ints better = candidate > best.cosine, name = names[r];
        names[r] = better ? best.name : name;
        best.name = better ? name : best.name;
      }
      cosines[r] = min(best.cosine, candidate);
      best.cosine = max(candidate, best.cosine);
    }
    rank.cosine = best.cosine;
    if constexpr (Named) rank.name = best.name;
  };
  for (Index i = 0; i < k - 1; ++i) visit(ranks[i]);
  visit(ranks[k - 1]);  // apart, so that the compiler drops what it would hand on
}

// Adds one span of channels to the products of a tile.
[[gnu::noinline]] void add_span(const Descriptor* support, const float* panel, Index first, Index channels,
                                Floats (&totals)[kTileRows][2]) {
  const float* rows[kTileRows];
  FSL_UNROLL
  for (int r = 0; r < kTileRows; ++r) rows[r] = support[r].values + first;
  Floats sums[kTileRows][2] = {};
  broadcast_tile(rows, 1, panel + first * kPanel, kPanel, min(kChannelSpan, channels - first), sums);
  FSL_UNROLL
  for (int v = 0; v < 2 * kTileRows; ++v)
    totals[v / 2][v % 2] = first ? totals[v / 2][v % 2] + sums[v / 2][v % 2] : sums[v / 2][v % 2];
}

// Ranks `count` support descriptors, in whole tiles, for one `panel [C,kPanel]`. `ranks` is [2,k].
template <bool Named>
void rank_block(const float* panel, Index channels, const Descriptor* support, Index count, Rank* ranks, Index k) {
  for (const Descriptor* end = support + count; support < end; support += kTileRows) {
    Floats products[kTileRows][2];
    add_span(support, panel, 0, channels, products);
    for (Index first = kChannelSpan; first < channels; first += kChannelSpan)
      add_span(support, panel, first, channels, products);
    FSL_UNROLL
    for (int half = 0; half < 2; ++half) {
      Floats cosines[kTileRows];
      FSL_UNROLL
      for (int r = 0; r < kTileRows; ++r) cosines[r] = products[r][half] * support[r].scale;
      rank_candidates<Named>(cosines, support, ranks + half * k, k);
    }
  }
}

struct Neighbour {
  float cosine;
  std::int32_t name;
};

// The search in float32, for some query descriptors.
class ExactSearch {
 public:
  ExactSearch(const Descriptor* queries, Index count, Index channels, Index k)
      : channels_(channels),
        k_(k),
        panels_(ceil_div(count, kPanel)),
        packed_(panels_ * channels * kPanel),
        ranks_(panels_ * 2 * k) {
    for (Index i = 0; i < count; ++i) {
      float* lane = panel(i / kPanel) + i % kPanel;
      for (Index d = 0; d < channels; ++d) lane[d * kPanel] = queries[i].values[d] * queries[i].scale;
    }
  }

  // `support` is padded to whole tiles.
  void search(const Descriptor* support, Index count, bool named) const {
    for (Index i = 0; i < ranks_.size(); ++i) ranks_[i] = {Floats{} - __builtin_inff(), Ints{}};
    const Index most = round_up(1 + kSupportBlockFloats / channels_, kTileRows);
    for (Index first = 0; first < count; first += most)
      for (Index i = 0; i < panels_; ++i)
        (named ? rank_block<true> : rank_block<false>)(panel(i), channels_, support + first, min(most, count - first),
                                                       &ranks_[i * 2 * k_], k_);
  }

  void read(Index query, Neighbour* to) const {
    for (Index j = 0; j < k_; ++j) {
      const Rank& rank = ranks_[query / kLanes<float> * k_ + j];
      to[j] = {rank.cosine[query % kLanes<float>], rank.name[query % kLanes<float>]};
    }
  }

 private:
  float* panel(Index i) const { return packed_.data() + i * channels_ * kPanel; }

  const Index channels_, k_, panels_;
  const Buffer<float> packed_;  // [panels,C,kPanel], normalised
  const Buffer<Rank> ranks_;    // [panels,2,k]
};

// Some whole query images of one episode, ranked against one class at a time.
class NeighbourSearch {
 public:
  NeighbourSearch(In<3> descriptors, const Episodes& episodes, Index e, Range images, Index k)
      : descriptors_(descriptors),
        support_(episodes.support.at(e)),
        classes_(episodes, e),
        e_(e),
        images_(images),
        positions_(descriptors.shape[1]),
        channels_(descriptors.shape[2]),
        k_(k),
        screened_(screen_pays()),
        queries_(describe_queries(episodes)),
        screen_(queries_.data(), screened_ ? queries_.size() : 0, channels_, k),
        exact_(queries_.data(), screened_ ? 0 : queries_.size(), channels_, k),
        nearest_(queries_.size() * k) {}

  void score(Index c, Out<3> logits, View<std::int32_t, 5> neighbours) {
    const bool named = neighbours.shape[4];
    const Index count = classes_.shots(c) * positions_;
    const Buffer<Descriptor> support(round_up(count, kTileRows));
    float fault = 0;  // NaN if a descriptor has any, which the ranking would drop
    for (Index i = 0; i < count; ++i) {
      const Index place = classes_.place(c, i / positions_);
      support[i] = describe(support_[place], i % positions_, place);
      fault += 0 * support[i].scale;
    }
    for (Index i = count; i < support.size(); ++i) support[i] = {support[0].values, __builtin_nanf(""), 0};

    if (screened_) {
      search_screened(support.data(), count, named);
    } else {
      exact_.search(support.data(), count, named);
      for (Index i = 0; i < queries_.size(); ++i) exact_.read(i, &nearest_[i * k_]);
    }
    for (Index q = 0, i = 0; q < images_.size(); ++q) {
      double total = fault;
      for (Index p = 0; p < positions_; ++p, ++i)
        for (Index j = 0; j < k_; ++j) {
          total += nearest_[i * k_ + j].cosine + 0 * queries_[i].scale;
          if (named) *neighbours.at(e_, images_.begin + q, p, c, j) = nearest_[i * k_ + j].name;
        }
      *logits.at(e_, images_.begin + q, c) = total;
    }
  }

 private:
  bool screen_pays() const {
    for (Index c = 0; c < classes_.count(); ++c)
      if (!Screen::pays(classes_.shots(c) * positions_, channels_, k_)) return false;
    return true;
  }

  Descriptor describe(Index row, Index position, Index place) const {
    const float* x = descriptors_.at(row, position);
    return {x, inverse_norm(x, channels_), std::int32_t(place * positions_ + position)};
  }

  Buffer<Descriptor> describe_queries(const Episodes& episodes) const {
    Buffer<Descriptor> queries(images_.size() * positions_);
    for (Index i = 0; i < queries.size(); ++i)
      queries[i] = describe(*episodes.query.at(e_, images_.begin + i / positions_), i % positions_, 0);
    return queries;
  }

  // Scores the screen's candidates in float32. Where the k-th does not clear the bound on the rest, searches them all.
  void search_screened(const Descriptor* support, Index count, bool named) {
    screen_.search(support, count);
    const Buffer<Descriptor> doubtful(queries_.size());
    Index doubts = 0;
    for (Index i = 0; i < queries_.size(); ++i) {
      Neighbour* best = &nearest_[i * k_];
      for (Index j = 0; j < k_; ++j) best[j] = {-__builtin_inff(), 0};
      for (Index j = 0; j < k_ + Screen::kSpare; ++j) {
        const Descriptor &query = queries_[i], &other = support[screen_.candidate(i, j)];
        const float cosine = dot(query.values, other.values, channels_) * query.scale * other.scale;
        if (!(cosine > best[k_ - 1].cosine)) continue;
        Index place = k_ - 1;
        for (; place && cosine > best[place - 1].cosine; --place) best[place] = best[place - 1];
        best[place] = {cosine, other.name};
      }
      if (best[k_ - 1].cosine < screen_.bound(i))
        doubtful[doubts++] = {queries_[i].values, queries_[i].scale, std::int32_t(i)};
    }
    const ExactSearch exact(doubtful.data(), doubts, channels_, k_);
    exact.search(support, count, named);
    for (Index i = 0; i < doubts; ++i) exact.read(i, &nearest_[doubtful[i].name * k_]);
  }

  const In<3> descriptors_;
  const Index* const support_;
  const Classes classes_;
  const Index e_;
  const Range images_;
  const Index positions_, channels_, k_;
  const bool screened_;
  const Buffer<Descriptor> queries_;
  Screen screen_;
  const ExactSearch exact_;
  const Buffer<Neighbour> nearest_;  // [queries,k]
};

void dn4_logits(Pool pool, In<3> descriptors, Episodes episodes, Index k, Out<3> logits,
                View<std::int32_t, 5> neighbours) {
  const Index count = episodes.count(), queries = episodes.queries(), ways = episodes.ways;
  const Index positions = descriptors.shape[1], fewest_shots = require_episodes(episodes, descriptors.shape[0]);
  require(descriptors.shape[2] > 0, "descriptors need at least one channel");
  require(k > 0 && k <= fewest_shots * positions, "k must lie between 1 and the descriptors of the smallest class");
  require(episodes.items() * positions <= INT32_MAX, "an episode has too many support descriptors");
  require_shape("logits", logits, {count, queries, ways});
  require_shape("neighbours", neighbours, {count, queries, positions, ways, neighbours.shape[4] ? k : 0});

  const Index shared = max(kTaskDescriptors, kTaskFloats / max<Index>(64, descriptors.shape[2]));
  const Index images = max<Index>(1, shared / positions), blocks = ceil_div(queries, images);
  const Index groups = pieces_for(pool.threads, count * blocks, ways);  // of classes
  parallel_for(pool, count * blocks * groups, [&](Index task) {
    const Index block = task / groups % blocks;
    const Range classes(ways, task % groups, groups);
    NeighbourSearch search(descriptors, episodes, task / groups / blocks, Range(queries, block, blocks), k);
    for (Index c = classes.begin; c < classes.end; ++c) search.score(c, logits, neighbours);
  });
}

}  // namespace
}  // namespace fsl
