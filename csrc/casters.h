// How Python's arguments become views: a tensor arrives as a DLPack capsule, which keeps it alive for the call.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <vector>

#include "dlpack.h"
#include "engine/engine.h"

namespace pybind11::detail {

template <class T, int N>
struct type_caster<fsl::View<T, N>> {
  using View = fsl::View<T, N>;
  PYBIND11_TYPE_CASTER(View, const_name("capsule"));

  bool load(handle source, bool) {
    if (!PyCapsule_IsValid(source.ptr(), "dltensor")) return false;
    value =
        fsl::dlpack::view_of<T, N>(*static_cast<fsl::dlpack::Tensor*>(PyCapsule_GetPointer(source.ptr(), "dltensor")));
    return true;
  }
};

template <class T>
struct type_caster<fsl::List<T>> {
  PYBIND11_TYPE_CASTER(fsl::List<T>, const_name("list"));

  bool load(handle source, bool) {
    items = source.cast<std::vector<T>>();
    value = {items.data(), fsl::Index(items.size())};
    return true;
  }

  std::vector<T> items;
};

template <>
struct type_caster<fsl::Episodes> {
  PYBIND11_TYPE_CASTER(fsl::Episodes, const_name("(support, labels, query, ways)"));

  bool load(handle source, bool) {
    using Rows = fsl::View<const fsl::Index, 2>;
    std::tie(value.support, value.labels, value.query, value.ways) =
        source.cast<std::tuple<Rows, Rows, Rows, fsl::Index>>();
    return true;
  }
};

template <>
struct type_caster<fsl::Linear> {
  PYBIND11_TYPE_CASTER(fsl::Linear, const_name("(gamma, beta, eps, weight, bias)"));

  bool load(handle source, bool) {
    std::tie(value.gamma, value.beta, value.eps, value.weight, value.bias) =
        source.cast<std::tuple<fsl::In<1>, fsl::In<1>, double, fsl::View<const fsl::Word, 3>, fsl::In<1>>>();
    return true;
  }
};

template <>
struct type_caster<fsl::Layer> {
  PYBIND11_TYPE_CASTER(fsl::Layer, const_name("layer"));

  bool load(handle source, bool) {
    std::tie(FSL_LAYER_FIELDS(value)) = source.cast<decltype(std::make_tuple(FSL_LAYER_FIELDS(value)))>();
    return true;
  }
};

}  // namespace pybind11::detail
