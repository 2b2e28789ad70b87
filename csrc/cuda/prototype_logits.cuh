// Scores against class means, as in fsl_fast/ops/prototype_logits.py. The means live in shared memory only.
//
// A block takes one episode, a tile of its classes and a slab of its queries, a span of the columns at a time. Each
// warp first averages one class. It then keeps kQueries x kClasses sums in registers, so that every number read from
// the bank or from shared memory is used four or five times.
#pragma once

#include "cuda/bank.cuh"
#include "cuda/launch.cuh"

namespace fsl {

constexpr int kClasses = 5, kQueries = 4;
constexpr int kSpanQuads = 512, kLargestSlab = 160;  // with the sums, 44 KB of shared memory
constexpr float kNormFloor = 1e-12f;

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ inline float4 operator-(float4 a, float4 b) { return {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w}; }
__device__ inline float add_dot(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

struct PrototypeProblem {
  Episodes episodes;
  View<float, 3> logits;
  View<float, 2> norms;  // [E,Q+ways], filled for the cosine's gradient if it has rows
  int span, slab, slabs, tiles;

  // The means [kClasses,span] are followed by their squared norms, and by the slab's sums [slab,kClasses+1].
  Index shared_bytes() const { return kClasses * span * sizeof(float4) + (slab + 1) * (kClasses + 1) * sizeof(float); }
};

template <class Rows, bool kCosine>
struct PrototypeJob : PrototypeProblem {
  static constexpr int kThreads = kClasses * kLanes;
  Rows bank;

  // This lane's columns of a class's mean. Returns their sum of squares.
  __device__ float average(Index e, Index label, Index first, int quads, float4* mean) const {
    const int lane = threadIdx.x % kLanes;
    for (int d = lane; d < quads; d += kLanes) mean[d] = {};
    int shots = 0;
    for (Index place = lane; place - lane < episodes.items(); place += kLanes) {
      const bool inside = place < episodes.items();
      const Index own = inside ? bank.start_of(*episodes.support.at(e, place)) : 0;
      unsigned members = __ballot_sync(kAllLanes, inside && *episodes.labels.at(e, place) == label);
      for (; members; members &= members - 1, ++shots) {
        const Index start = __shfl_sync(kAllLanes, own, __ffs(members) - 1);
#pragma unroll 4
        for (int d = lane; d < quads; d += kLanes) mean[d] = mean[d] + bank.quad(start, first + d);
      }
    }
    const float count = shots;
    float squares = 0;
    for (int d = lane; d < quads; d += kLanes) {
      mean[d] = {mean[d].x / count, mean[d].y / count, mean[d].z / count, mean[d].w / count};
      squares = add_dot(squares, mean[d], mean[d]);
    }
    return squares;
  }

  // Adds a span to the sums of the first `count` of kQueries queries. The last sum of each is its own squared norm.
  __device__ void compare(const Index* rows, int count, Index first, int quads, float* totals) const {
    Index starts[kQueries];
#pragma unroll
    for (int q = 0; q < kQueries; ++q) starts[q] = bank.start_of(rows[q < count ? q : 0]);
    float sums[kQueries][kClasses + 1] = {};
    for (int d = threadIdx.x % kLanes; d < quads; d += kLanes) {
      float4 z[kQueries];
#pragma unroll
      for (int q = 0; q < kQueries; ++q) z[q] = bank.quad(starts[q], first + d);
#pragma unroll
      for (int c = 0; c < kClasses + kCosine; ++c) {
#pragma unroll
        for (int q = 0; q < kQueries; ++q) {
          const float4 other = c < kClasses ? shared_memory[c * span + d] : z[q];
          // By differences: the expanded square cancels far from the origin.
          sums[q][c] = kCosine ? add_dot(sums[q][c], z[q], other) : add_dot(sums[q][c], z[q] - other, z[q] - other);
        }
      }
    }
    // Each sum goes to the lane of its own number, so that all are stored at once.
    const int lane = threadIdx.x % kLanes;
    float own = 0;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
#pragma unroll
      for (int c = 0; c < kClasses + kCosine; ++c) {
        const float sum = sum_over_lanes(sums[q][c]);
        if (lane == q * (kClasses + 1) + c) own = sum;
      }
    }
    if (lane < count * (kClasses + 1)) totals[lane] = first ? totals[lane] + own : own;
  }

  __device__ void operator()() const {
    const Index e = blockIdx.x / (slabs * tiles), first_class = blockIdx.x % tiles * kClasses;
    const Index first_query = Index(blockIdx.x / tiles % slabs) * slab, all_quads = blocks_for(bank.width, 4);
    const int warp = threadIdx.x / kLanes, count = lesser(slab, episodes.queries() - first_query);
    float* mean_squares = reinterpret_cast<float*>(shared_memory + kClasses * span);
    float* totals = mean_squares + kClasses + 1;

    float squares = 0;
    for (Index first = 0; first < all_quads; first += span) {
      const int quads = lesser(span, all_quads - first);
      squares += sum_over_lanes(average(e, first_class + warp, first, quads, shared_memory + warp * span));
      if (threadIdx.x % kLanes == 0) mean_squares[warp] = squares;
      __syncthreads();  // the means are complete
      for (int q = warp * kQueries; q < count; q += kClasses * kQueries)
        compare(episodes.query.at(e, first_query + q), lesser(kQueries, count - q), first, quads,
                totals + q * (kClasses + 1));
      __syncthreads();  // the means are free, and the sums complete
    }

    for (int i = threadIdx.x; i < count * kClasses; i += kThreads) {
      const Index q = first_query + i / kClasses, c = first_class + i % kClasses;
      if (c >= episodes.ways) continue;
      const float* sums = totals + i / kClasses * (kClasses + 1);
      if constexpr (kCosine) {
        const float query_norm = fmaxf(kNormFloor, sqrtf(sums[kClasses]));
        const float mean_norm = fmaxf(kNormFloor, sqrtf(mean_squares[i % kClasses]));
        *logits.at(e, q, c) = sums[i % kClasses] / query_norm / mean_norm;
        if (norms.shape[0] && c == 0) *norms.at(e, q) = query_norm;
        if (norms.shape[0] && q == 0) *norms.at(e, episodes.queries() + c) = mean_norm;
      } else {
        *logits.at(e, q, c) = -sums[i % kClasses];
      }
    }
  }
};

inline void prototype_logits(Context& context, Bank bank, Episodes episodes, bool cosine, View<float, 3> logits,
                             View<float, 2> norms) {
  require_scores(bank, episodes, logits.shape);
  if (norms.shape[0]) require_shape("norms", norms, {episodes.count(), episodes.queries() + episodes.ways});
  if (episodes.count() == 0 || episodes.queries() == 0) return;

  // Every slab averages the support again, so slabs are small only where the GPU would otherwise have room to spare.
  constexpr Index kRound = kClasses * kQueries;
  const Index tiles = blocks_for(episodes.ways, kClasses);
  const Index wanted = blocks_for(2 * multiprocessors(context), episodes.count() * tiles);
  const Index slab = lesser(kLargestSlab, kRound * blocks_for(episodes.queries(), wanted * kRound));
  const Index slabs = blocks_for(episodes.queries(), slab), span = lesser(kSpanQuads, blocks_for(bank.width, 4));
  const PrototypeProblem problem{episodes, logits, norms, int(span), int(slab), int(slabs), int(tiles)};

  const auto launch_on = [&](auto rows) {
    const Index blocks = episodes.count() * slabs * tiles;
    if (cosine)
      return launch(context, blocks, problem.shared_bytes(), PrototypeJob<decltype(rows), true>{problem, rows});
    launch(context, blocks, problem.shared_bytes(), PrototypeJob<decltype(rows), false>{problem, rows});
  };
  if (!bank.is_aligned()) return launch_on(bank);
  if (bank.format == Format::kFloat32) return launch_on(AlignedBank<Format::kFloat32>{bank});
  if (bank.format == Format::kFloat16) return launch_on(AlignedBank<Format::kFloat16>{bank});
  launch_on(AlignedBank<Format::kBfloat16>{bank});
}

}  // namespace fsl
