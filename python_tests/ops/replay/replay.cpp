// Serves kernel calls over stdin and stdout, in the format of python_tests/ops/targets.py.
// Each tensor gets an allocation of its exact size, so that AddressSanitizer sees any overrun.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <memory>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/own_threads.h"
#include "dlpack.h"
#include "engine/engine.h"

namespace fsl {

extern const Kernels tested_kernels;
extern const Engine tested_engine;

namespace {

using Bytes = std::vector<char>;

void read_exactly(void* to, std::size_t size) {
  if (size && std::fread(to, size, 1, stdin) != 1) std::exit(0);
}

void write_bytes(const Bytes& bytes) {
  const Index size = bytes.size();
  std::fwrite(&size, sizeof size, 1, stdout);
  if (size) std::fwrite(bytes.data(), size, 1, stdout);
}

struct Request {
  std::list<Bytes> tensors;
  std::list<std::shared_ptr<void>> lists;
  std::string refusal;

  template <class T>
  T next() {
    T value{};
    read(value);
    return value;
  }

  void read(Index& value) { read_exactly(&value, sizeof value); }
  void read(double& value) { read_exactly(&value, sizeof value); }
  void read(bool& value) { value = next<Index>(); }
  void read(Bytes& bytes) {
    bytes = Bytes(next<Index>());
    read_exactly(bytes.data(), bytes.size());
  }
  void read(Episodes& episodes) {
    read(episodes.support), read(episodes.labels), read(episodes.query), read(episodes.ways);
  }
  void read(Linear& layer) {
    read(layer.gamma), read(layer.beta), read(layer.eps), read(layer.weight), read(layer.bias);
  }
  void read(Layer& layer) {
    std::apply([&](auto&... fields) { (read(fields), ...); }, std::tie(FSL_LAYER_FIELDS(layer)));
  }
  template <class T>
  void read(List<T>& list) {
    const auto items = std::make_shared<std::vector<T>>(next<Index>());
    for (T& item : *items) read(item);
    list = {items->data(), Index(items->size())};
    lists.push_back(items);
  }
  template <class T, int N>
  void read(View<T, N>& view) {
    const auto kind = dlpack::Kind(next<Index>());
    const std::uint8_t bits = next<Index>();
    const std::int32_t axes = next<Index>();
    std::vector<Index> sizes(2 * axes);
    for (Index& size : sizes) read(size);
    char* data = tensors.emplace_back(next<Bytes>()).data();
    attempt([&] {
      view = dlpack::view_of<T, N>({data, dlpack::kCpu, 0, axes, kind, bits, 1, sizes.data(), sizes.data() + axes, 0});
    });
  }

  // Does nothing once something has been refused, so that the rest of the request is still read.
  template <class Work>
  void attempt(Work work) {
    try {
      if (refusal.empty()) work();
    } catch (const std::invalid_argument& error) {
      refusal = error.what();
    }
  }
};

template <class... Arguments>
void serve(void (*kernel)(Pool, Arguments...)) {
  Request request;
  const Pool pool{int(request.next<Index>()), fork_own_threads};
  const std::tuple<Pool, Arguments...> arguments{pool, request.next<Arguments>()...};  // braces read in order
  request.attempt([&] { std::apply(kernel, arguments); });
  write_bytes({request.refusal.begin(), request.refusal.end()});
  for (const Bytes& tensor : request.tensors) write_bytes(tensor);
  std::fflush(stdout);
}

}  // namespace
}  // namespace fsl

int main() {
  for (;;) {
    const auto name = fsl::Request().next<fsl::Bytes>();
    fsl::TESTED.for_each([&](const char* known, auto* kernel) {
      if (std::string(name.begin(), name.end()) == known) fsl::serve(kernel);
    });
  }
}
