// Batch normalisation in training, with the skip, pooling and activation that follow it. Memory bounds all of them, so
// each direction makes two passes over the maps, and the gradient finds the pooling's winners again instead of reading
// stored ones.
#pragma once

#include "cpu/activation.h"
#include "cpu/scratch.h"

namespace fsl {
namespace {

constexpr Index kRowTasks = 32;      // fixed, so that sums do not depend on the number of threads
constexpr Index kSummedPixels = 64;  // about the longest float32 sum

// Calls body(task, image, first row, end row) for short runs of rows.
template <class Body>
FSL_INLINE void for_rows(Pool pool, Index images, Index height, Index width, Body body) {
  const Index step = ceil_div(kSummedPixels, max<Index>(1, width)), runs = ceil_div(height, step);
  parallel_for(pool, min(kRowTasks, images * runs), [&](Index task) {
    const Range mine(images * runs, task, min(kRowTasks, images * runs));
    for (Index i = mine.begin; i < mine.end; ++i)
      body(task, i / runs, i % runs * step, min(height, (i % runs + 1) * step));
  });
}

// Two sums for each channel: in float32 over a run of rows, and in float64 over the runs.
class ChannelSums {
 public:
  explicit ChannelSums(Index channels) : runs_(2 * kRowTasks, channels), totals_(2 * kRowTasks, channels) {}

  float* run(Index task, int which) const { return runs_[2 * task + which]; }

  // Ends a run. term(channel, first sum, second sum) may change the sums.
  template <class Term>
  FSL_INLINE void carry(Index task, Term term) const {
    float* __restrict first = run(task, 0), * __restrict second = run(task, 1);
    double* __restrict firsts = totals_[2 * task], * __restrict seconds = totals_[2 * task + 1];
    for (Index c = 0; c < runs_.columns; ++c) {
      double a = first[c], b = second[c];
      term(c, a, b);
      firsts[c] += a, seconds[c] += b, first[c] = second[c] = 0;
    }
  }

  double total(int which, Index channel) const {
    double sum = 0;
    for (Index task = 0; task < kRowTasks; ++task) sum += totals_[2 * task + which][channel];
    return sum;
  }

 private:
  const Matrix<float> runs_;
  const Matrix<double> totals_;
};

FSL_INLINE void add_to(float* sum, Floats term) { store(sum, load(sum) + term); }

inline void take_statistics(Pool pool, In<4> z, Out<1> mean, Out<1> var) {
  const Index width = z.shape[2], channels = z.shape[3];
  const ChannelSums sums(channels);
  const Matrix<float> origins(kRowTasks, channels);
  for_rows(pool, z.shape[0], z.shape[1], width, [&](Index task, Index image, Index first, Index end) {
    const auto for_vectors = [&](auto step) FSL_INLINE_LAMBDA {
      for (Index row = first; row < end; ++row)
        for (Index column = 0; column < width; ++column) {
          const float* pixel = z.at(image, row, column);
          across<float>(channels, [=](Index i, auto lanes) FSL_INLINE_LAMBDA { step(i, load(pixel + i, lanes)); });
        }
    };
    // Squares are taken about the run's own mean, so that nothing cancels. The second reading is from cache.
    const double pixels = (end - first) * width;
    const float share = 1 / pixels;
    float *origin = origins[task], *linear = sums.run(task, 0), *squares = sums.run(task, 1);
    __builtin_memset(origin, 0, channels * sizeof(float));
    for_vectors([=](Index i, Floats v) FSL_INLINE_LAMBDA { add_to(origin + i, share * v); });
    for_vectors([=](Index i, Floats v) FSL_INLINE_LAMBDA {
      const Floats away = v - load(origin + i);
      add_to(linear + i, away), add_to(squares + i, away * away);
    });
    sums.carry(task, [=](Index c, double& sum, double& square) {
      square += origin[c] * (2 * sum + pixels * origin[c]), sum += pixels * origin[c];
    });
  });
  const double pixels = z.shape[0] * z.shape[1] * width;
  for (Index c = 0; c < channels; ++c) {
    const double centre = sums.total(0, c) / pixels;
    *mean.at(c) = centre, *var.at(c) = max(0.0, sums.total(1, c) / pixels - centre * centre);
  }
}

// The pixels behind one output: one, or a pooling's four. Past the map's edge, the last pixel stands in.
template <int Side>
struct Window {
  static constexpr int kPixels = Side * Side;

  template <class T>
  FSL_INLINE static void find(const View<T, 4>& maps, Index image, Index row, Index column, T* absent,
                              T* (&pixels)[kPixels]) {
    FSL_UNROLL
    for (int p = 0; p < kPixels; ++p)
      pixels[p] = maps.shape[0] ? maps.at(image, min(row * Side + p / Side, maps.shape[1] - 1),
                                          min(column * Side + p % Side, maps.shape[2] - 1))
                                : absent;
  }

  Window() = default;
  FSL_INLINE Window(const In<4>& maps, const In<4>& skips, const float* zeros, Index image, Index row, Index column) {
    find(maps, image, row, column, zeros, z), find(skips, image, row, column, zeros, skip);
    const int down = row * Side + 1 < maps.shape[1], along = column * Side + 1 < maps.shape[2];
    FSL_UNROLL
    for (int p = 0; p < kPixels; ++p) names[p] = p / Side * down * Side + p % Side * along;
  }

  const float *z[kPixels], *skip[kPixels];
  float names[kPixels];  // a stand-in has the name of its pixel
};

// A vector of channels of a window, normalised and pooled.
template <int Side>
struct Pooled {
  Floats centred[Side * Side], best, best_centred, winner;
};

class Normalisation {
 public:
  Normalisation(In<1> gamma, In<1> beta, const float* mean, const float* var, double eps) : rows_(5, gamma.shape[0]) {
    for (Index c = 0; c < rows_.columns; ++c) {
      const double inverse = 1 / __builtin_sqrt(var[c] + eps);
      rows_[0][c] = mean[c], rows_[1][c] = *gamma.at(c) * inverse, rows_[2][c] = *beta.at(c), rows_[3][c] = inverse;
    }
  }

  const float* mean() const { return rows_[0]; }
  const float* scale() const { return rows_[1]; }
  const float* zeros() const { return rows_[4]; }

  template <int Side, class Lanes>
  FSL_INLINE Pooled<Side> apply(const Window<Side>& window, Index i, Lanes lanes) const {
    Pooled<Side> pooled;
    const Floats mean = load(rows_[0] + i), scale = load(rows_[1] + i), beta = load(rows_[2] + i);
    FSL_UNROLL
    for (int p = 0; p < Side * Side; ++p) {
      const Floats centred = pooled.centred[p] = load(window.z[p] + i, lanes) - mean;
      const Floats value = centred * scale + (beta + load(window.skip[p] + i, lanes));
      if (p == 0) {
        pooled.best = value, pooled.best_centred = centred, pooled.winner = Floats{};
        continue;
      }
      pooled.best_centred = value > pooled.best ? centred : pooled.best_centred;
      pooled.winner = value > pooled.best ? Floats{} + window.names[p] : pooled.winner;
      pooled.best = larger(pooled.best, value);
    }
    return pooled;
  }

  // From the sums of g and of g * centred: the rows `level` and `tilt` of dz = scale * (g - level - tilt * centred).
  Matrix<float> line_through(const ChannelSums& sums, In<4> z, Out<1> dgamma, Out<1> dbeta) const {
    Matrix<float> line(2, rows_.columns);
    const double pixels = z.shape[0] * z.shape[1] * z.shape[2];
    for (Index c = 0; c < rows_.columns; ++c) {
      const double inverse = rows_[3][c], of_beta = sums.total(0, c), of_gamma = sums.total(1, c) * inverse;
      *dbeta.at(c) = of_beta, *dgamma.at(c) = of_gamma;
      line[0][c] = of_beta / pixels, line[1][c] = of_gamma * inverse / pixels;
    }
    return line;
  }

 private:
  const Matrix<float> rows_;
};

template <class... Vectors>
void require_channels(Index channels, Vectors... vectors) {
  (require_shape("a vector of the normalisation", vectors, {channels}), ...);
}

void bn_pool_relu(Pool pool, In<4> z, In<1> gamma, In<1> beta, double eps, In<4> skip, double slope, bool pooled,
                  Out<4> y, Out<1> mean, Out<1> var) {
  const Index channels = z.shape[3];
  const Ending ending(z.shape, skip, slope, pooled, y.shape);
  require(z.shape[0] * z.shape[1] * z.shape[2] > 0, "statistics need at least one pixel");
  require_channels(channels, gamma, beta, mean, var);
  advise_huge_pages(y);
  take_statistics(pool, z, mean, var);
  const Normalisation normalisation(gamma, beta, mean.data, var.data, eps);
  with_constant<2>(1 + pooled, [&]<int Side>() {
    for_rows(pool, y.shape[0], y.shape[1], y.shape[2], [&](Index, Index image, Index first, Index end) {
      for (Index row = first; row < end; ++row)
        for (Index column = 0; column < y.shape[2]; ++column) {
          const Window<Side> window(z, skip, normalisation.zeros(), image, row, column);
          float* to = y.at(image, row, column);
          across<float>(channels, [&](Index i, auto lanes) FSL_INLINE_LAMBDA {
            store(to + i, ending.activate(normalisation.apply(window, i, lanes).best), lanes);
          });
        }
    });
  });
}

void bn_pool_relu_backward(Pool pool, In<4> grad, In<4> z, In<1> gamma, In<1> beta, double eps, In<4> skip,
                           double slope, bool pooled, In<1> mean, In<1> var, Out<4> dz, Out<4> dskip, Out<1> dgamma,
                           Out<1> dbeta) {
  const Index channels = z.shape[3];
  const Ending ending(z.shape, skip, slope, pooled, grad.shape);
  require_channels(channels, gamma, beta, mean, var, dgamma, dbeta);
  require_shape("dz", dz, z.shape);
  if (dskip.shape[0]) require_shape("dskip", dskip, z.shape);
  advise_huge_pages(dz), advise_huge_pages(dskip);
  const Normalisation normalisation(gamma, beta, mean.data, var.data, eps);
  const auto before_activation = [&](Floats upstream, Floats best)
                                     FSL_INLINE_LAMBDA { return best <= 0 ? upstream * ending.slope : upstream; };

  with_constant<2>(1 + pooled, [&]<int Side>() {
    const ChannelSums sums(channels);
    for_rows(pool, grad.shape[0], grad.shape[1], grad.shape[2], [&](Index task, Index image, Index first, Index end) {
      float *plain = sums.run(task, 0), *weighted = sums.run(task, 1);
      for (Index row = first; row < end; ++row)
        for (Index column = 0; column < grad.shape[2]; ++column) {
          const Window<Side> window(z, skip, normalisation.zeros(), image, row, column);
          const float* upstream = grad.at(image, row, column);
          across<float>(channels, [&](Index i, auto lanes) FSL_INLINE_LAMBDA {
            const Pooled<Side> pooled = normalisation.apply(window, i, lanes);
            const Floats g = before_activation(load(upstream + i, lanes), pooled.best);
            add_to(plain + i, g), add_to(weighted + i, g * pooled.best_centred);
          });
        }
      sums.carry(task, [](Index, double&, double&) {});
    });

    const Matrix<float> line = normalisation.line_through(sums, z, dgamma, dbeta);
    const float *level = line[0], *tilt = line[1];

    const Index columns = ceil_div(z.shape[2], Side);
    for_rows(pool, z.shape[0], ceil_div(z.shape[1], Side), columns, [&](Index, Index image, Index first, Index end) {
      for (Index row = first; row < end; ++row)
        for (Index column = 0; column < columns; ++column) {
          const Window<Side> window(z, skip, normalisation.zeros(), image, row, column);
          float *to_z[Side * Side], *to_skip[Side * Side];
          window.template find<float>(dz, image, row, column, nullptr, to_z);
          window.template find<float>(dskip, image, row, column, nullptr, to_skip);
          const bool kept = row < grad.shape[1] && column < grad.shape[2];
          const float* upstream = kept ? grad.at(image, row, column) : nullptr;
          across<float>(channels, [&](Index i, auto lanes) FSL_INLINE_LAMBDA {
            const Pooled<Side> pooled = normalisation.apply(window, i, lanes);
            const Floats g = kept ? before_activation(load(upstream + i, lanes), pooled.best) : Floats{};
            const Floats scale = load(normalisation.scale() + i), mean_g = load(level + i), lean = load(tilt + i);
            FSL_UNROLL
            for (int p = 0; p < Side * Side; ++p) {
              const Floats own = pooled.winner == window.names[p] ? g : Floats{};
              store(to_z[p] + i, scale * (own - mean_g - lean * pooled.centred[p]), lanes);
              if (to_skip[0]) store(to_skip[p] + i, own, lanes);
            }
          });
        }
    });
  });
}

}  // namespace
}  // namespace fsl
