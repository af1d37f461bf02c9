// Each layer is a Python object that is made once, from nested tuples, and can be run many times.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "../cpu/api.h"
#include "layers.h"

namespace py = pybind11;
using namespace dualkern;
using namespace dualkern::layers;

namespace {

// Reads a struct from a tuple of its fields.
template <class Struct, class... Fields>
struct FromTuple {
  PYBIND11_TYPE_CASTER(Struct, py::detail::const_name("tuple"));

  bool load(py::handle source, bool) {
    const auto build = [](auto&&... fields) { return Struct{std::move(fields)...}; };
    value = std::apply(build, source.cast<std::tuple<Fields...>>());
    return true;
  }
};

using Parts = std::vector<Part>;
using Size = int64_t;

}  // namespace

namespace pybind11::detail {

template <>
struct type_caster<Address> {
  PYBIND11_TYPE_CASTER(Address, const_name("int"));
  bool load(handle source, bool) { return value = {source.cast<uintptr_t>()}, true; }
};
template <>
struct type_caster<Dtype> {
  PYBIND11_TYPE_CASTER(Dtype, const_name("int"));
  bool load(handle source, bool) { return value = Dtype(source.cast<int>()), true; }
};

#define DK_FROM_TUPLE(Struct, ...) \
  template <>                      \
  struct type_caster<Struct> : FromTuple<Struct, __VA_ARGS__> {}

DK_FROM_TUPLE(Part, Address, Size);
DK_FROM_TUPLE(PerChannel, Address, Size);
DK_FROM_TUPLE(Source, Parts, Size, Size, Size, Address, bool, bool);
DK_FROM_TUPLE(Geometry, Size, Size, Size, Size, Size);
DK_FROM_TUPLE(Filter, Address, Size, Size, Size, Size, Size, Address);
DK_FROM_TUPLE(Tokens, Address, Size, Size);

}  // namespace pybind11::detail

namespace {

template <class... Fields, class Layer>
void bind(py::module_& module, const char* name, void (*Kernels::*kernel)(const Layer&, int)) {
  py::class_<Layer>(module, name, py::module_local())
      .def(py::init<Fields...>())
      .def(
          "run", [=](const Layer& layer, int threads) { (cpu::layers().*kernel)(layer, threads); },
          py::call_guard<py::gil_scoped_release>());
}

}  // namespace

void bind_layers(py::module_& module) {
  bind<Parts, Dtype, bool, Size, Size, Size, double, PerChannel, PerChannel, PerChannel, bool,
       Address, Address>(module, "Norm", &Kernels::norm);
  bind<Norm, Address, Address, Address>(module, "NormGradient", &Kernels::norm_gradient);
  bind<Source, Geometry, std::vector<Filter>, Address, float, Address>(module, "Conv",
                                                                       &Kernels::conv);
  bind<Source, Geometry, Part, Address>(module, "FilterGradient", &Kernels::filter_gradient);
  bind<Tokens, Tokens, Tokens, Tokens, Size, Size, Size>(module, "Attention", &Kernels::attention);
  module.def("scratch_bytes", scratch_bytes);
  module.def("ask_for_huge_pages", cpu::ask_for_huge_pages);
}
