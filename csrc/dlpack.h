// From a DLPack tensor to a view, with the checks that every tensor passes on its way to a kernel.
#pragma once

#include <type_traits>

#include "checks.h"
#include "view.h"

namespace fsl::dlpack {

enum Device : std::int32_t { kCpu = 1, kCuda = 2 };
enum Kind : std::uint8_t { kInteger = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4 };

// DLTensor of the DLPack ABI, with which a capsule named "dltensor" begins.
struct Tensor {
  void* data;
  Device device;
  std::int32_t device_number;
  std::int32_t ndim;
  Kind kind;
  std::uint8_t bits;
  std::uint16_t lanes;
  const Index* shape;
  const Index* strides;  // null when contiguous
  std::uint64_t byte_offset;
};

// Specialise for element types that C++ lacks.
template <class T>
constexpr Kind kKindOf = std::is_unsigned_v<T>   ? kUnsigned
                         : std::is_integral_v<T> ? kInteger
                                                 : kFloat;

// The device whose tensors this extension module takes.
#ifdef __CUDACC__
constexpr Device kDevice = kCuda;
#else
constexpr Device kDevice = kCpu;
#endif

template <class T, int N>
View<T, N> view_of(const Tensor& tensor) {
  require(tensor.device == kDevice, "a tensor is on the wrong device");
  require(tensor.kind == kKindOf<std::remove_const_t<T>> && tensor.bits == 8 * sizeof(T) && tensor.lanes == 1,
          "a tensor has the wrong dtype");
  require(tensor.ndim == N, "a tensor has the wrong number of axes");
  require_size(tensor.shape, N);
  View<T, N> view{reinterpret_cast<T*>(static_cast<char*>(tensor.data) + tensor.byte_offset), {}, {}};
  Index elements = 1;
  for (int axis = N - 1; axis >= 0; --axis) {
    view.shape[axis] = tensor.shape[axis];
    view.stride[axis] = tensor.strides && tensor.shape[axis] > 1 ? tensor.strides[axis] : elements;
    elements *= tensor.shape[axis];
  }
  require(view.stride[N - 1] == 1 || elements == 0, "a tensor's last stride is not 1");
  if (!std::is_const_v<T> && elements) require_no_overlap(view.shape, view.stride, N);
  return view;
}

}  // namespace fsl::dlpack
