// A whole convolutional network. Each thread takes some images through all the layers, with no barrier between them.
// Fewer images than threads are shared out, a chain of layers at a time.
#pragma once

#include "engine/layer_checks.h"
#include "engine/plan.h"

namespace fsl {
namespace {

constexpr Index kGroupPixels = 2 * 224 * 224;  // of a thread's images: more share the weights, and leave the cache
constexpr Pool kAlone{1, nullptr};

inline void run_lines(const Step& step, Range lines) {
  switch (step.layer.kind) {
    case Layer::kExact:
      return convolve_exactly(step, lines);
    case Layer::kRounded:
      return convolve_rounded(step, lines);
    case Layer::kMean:
      return average(step, lines);
    case Layer::kNorm:
      return normalise_pixels(step, lines);
    default:
      return filter_channels(step, lines);
  }
}

// Makes some lines of a chain's last map. Each layer asks the one before it for the lines that it is about to read.
class Chain {
 public:
  Chain(const Plan& plan, const Map* maps, Index last, Range lines)
      : plan_(plan), maps_(maps), first_(plan.chain_start(last)), links_(last - first_ + 1) {
    Index floats = 0;
    for (Index i = links_.size() - 1; i >= 0; --i) {
      const Layer& layer = plan.maker(first_ + i);
      Link& link = links_[i];
      link.y = maps[first_ + i], link.band = ceil_div(kBandPixels, layer.width), link.remaining = lines;
      if (i + 1 < links_.size()) {
        // From one image to the next, the windows may move on by more than their stride.
        const Layer& reader = plan.maker(first_ + i + 1);
        const Index pace = max(reader.stride, layer.height - (reader.height - 1) * reader.stride);
        link.y.lines = (links_[i + 1].band - 1) * pace + reader.size + link.band - 1;
        link.start = floats, floats += link.y.lines * link.y.width * link.y.pitch;
      }
      const Step step = step_of(plan, maps, first_ + i);
      lines = Range::of(step.lines_under(lines.begin).begin, step.lines_under(lines.end - 1).end);
    }
    float* const rings = workspace<Chain>(floats);
    for (Index i = 0; i + 1 < links_.size(); ++i) links_[i].y.data = rings + links_[i].start;
  }

  static Step step_of(const Plan& plan, const Map* maps, Index map) {
    const Layer& layer = plan.maker(map);
    const auto operand = [&](Index number) { return number == Layer::kNone ? Map{} : maps[number]; };
    return {layer, maps[layer.input], operand(layer.gate), operand(layer.skip), maps[map]};
  }

  void run() { make(links_.size() - 1, links_[links_.size() - 1].remaining.end); }

 private:
  struct Link {
    Map y;
    Index band, start;
    Range remaining{0, 0, 1};
  };

  void make(Index i, Index until) {
    Link& link = links_[i];
    Step step = step_of(plan_, maps_, first_ + i);
    step.y = link.y;
    if (i) step.x = links_[i - 1].y;
    while (link.remaining.begin < until) {
      const Range band = Range::of(link.remaining.begin, min(link.remaining.end, link.remaining.begin + link.band));
      if (i) make(i - 1, step.lines_under(band.end - 1).end);
      run_lines(step, band);
      link.remaining.begin = band.end;
    }
  }

  const Plan& plan_;
  const Map* const maps_;
  const Index first_;
  const Buffer<Link> links_;
};

inline void run_images(Pool pool, const Plan& plan, In<4> images, List<Out<4>> outputs, Range some) {
  const Buffer<Map> maps(plan.places.size());
  float* const slots = workspace<Plan>(some.size() * plan.slot_start(plan.slots));
  for (Index map = 0; map < maps.size(); ++map) {
    const Place& place = plan.places[map];
    Map& made = maps[map] = {
        nullptr, place.height, place.width, place.channels, pitch_for(place.channels), some.size() * place.height};
    if (!map) made.data = const_cast<float*>(images.at(some.begin)), made.pitch = place.channels;
    if (place.output != Layer::kNone)
      made.data = outputs.items[place.output].at(some.begin), made.pitch = place.channels;
    if (place.slot != Layer::kNone) made.data = slots + some.size() * plan.slot_start(place.slot);
  }
  for (Index map = 1; map < maps.size(); ++map) {
    if (!plan.is_needed(map) || plan.places[map].in_ring) continue;
    const Step step = Chain::step_of(plan, maps.data(), map);
    if (step.layer.kind == Layer::kWinograd) {
      convolve_by_points(pool, step);
      continue;
    }
    const Index parts = min<Index>(pool.threads, step.y.lines);
    parallel_for(pool, parts, [&](Index part) {
      const Range lines(step.y.lines, part, parts);
      plan.chain_start(map) == map ? run_lines(step, lines) : Chain(plan, maps.data(), map, lines).run();
    });
  }
}

template <class T>
void require_dense(const View<T, 4>& view) {
  require(view.stride[2] == view.shape[3] && view.stride[1] == view.shape[2] * view.stride[2] &&
              view.stride[0] == view.shape[1] * view.stride[1],
          "images and maps must be contiguous");
}

void network(Pool pool, In<4> images, List<Layer> layers, View<const Index, 1> wanted, List<Out<4>> outputs) {
  const Index count = images.shape[0], threads = pool.threads = max(1, pool.threads);
  require_dense(images);
  require_layers(images, layers);
  require_shape("wanted", wanted, {outputs.count});
  for (Index i = 0; i < outputs.count; ++i) {
    const Index map = *wanted.at(i);
    require((i ? *wanted.at(i - 1) : 0) < map && map <= layers.count, "the wanted maps must be layers', in order");
    const Layer& layer = layers.items[map - 1];
    require_shape("a map", outputs.items[i], {count, layer.height, layer.width, layer.channels});
    require_dense(outputs.items[i]);
  }
  const Plan plan(images, layers, wanted);
  const Index apart = count - count % threads,
              group = max<Index>(1, kGroupPixels / (images.shape[1] * images.shape[2]));
  const Index tasks = min(apart, round_up(ceil_div(apart, group), threads));
  parallel_for(pool, tasks, [&](Index task) { run_images(kAlone, plan, images, outputs, Range(apart, task, tasks)); });
  for (Index first = apart; first < count; first += group)
    run_images(pool, plan, images, outputs, Range::of(first, min(count, first + group)));
}

}  // namespace
}  // namespace fsl
