// The Python module. It sees addresses and strides, never tensors, so it does not link torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/api.h"
#include "cuda/api.h"
#include "plan.h"

namespace py = pybind11;
using namespace dualkern;

void bind_layers(py::module_& module);

PYBIND11_MODULE(_C, module) {
  using Terms = std::vector<Plan::Values<double>>;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init<const Plan::Sizes&, bool, const std::vector<Plan::View>&,
                    const Plan::Coefficients&, const Terms&, const Terms&, bool, bool>());

#ifdef DK_WITH_CPU
  py::module_ on_cpu = module.def_submodule("cpu");
  bind_layers(on_cpu);
  on_cpu.def("instruction_sets", cpu::instruction_sets);
  on_cpu.def("use_instruction_set", cpu::use_instruction_set);
  on_cpu.def(
      "run",
      [](const Plan& plan, const Addresses& addresses, int threads) {
        const Call call = plan.bind(addresses);
        (plan.is_loss() ? cpu::loss : cpu::step)(call, plan.backward, threads);
        return plan.backward || cpu::timesteps_are_sound(call);
      },
      WithoutGil());
#endif

#ifdef DK_WITH_CUDA
  py::module_ on_cuda = module.def_submodule("cuda");
  on_cuda.def("obstacle", cuda::obstacle);
  on_cuda.def("partial_count", [](const Plan& plan, const Addresses& addresses, int device) {
    return cuda::partial_count(plan.bind(addresses), device);
  });
  on_cuda.def(
      "run",
      [](const Plan& plan, const Addresses& addresses, int device, uintptr_t stream,
         uintptr_t partials) {
        Call call = plan.bind(addresses);
        call.partials = reinterpret_cast<double*>(partials);
        (plan.is_loss() ? cuda::loss : cuda::step)(call, plan.backward, {device, stream});
      },
      WithoutGil());
#endif
}
