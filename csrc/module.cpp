// The Python module. It sees addresses and strides, never tensors, so it does not link torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>
#include <vector>

#include "cpu/api.h"
#include "cuda/api.h"

namespace py = pybind11;
using namespace dualkern;

namespace {

using Sizes = std::array<int64_t, kAxes>;
// Slot, index of its tensor, dtype, then its offset and strides in elements.
using View = std::tuple<int, size_t, int, int64_t, Sizes>;
// Address (0 for none), stride and constant.
template <class Value>
using Values = std::tuple<uintptr_t, int64_t, Value>;
// Row, levels, last timestep, column, t, t_prev, eta, clip and keep.
using Coefficients = std::tuple<uintptr_t, uintptr_t, int64_t, int, Values<int64_t>,
                                Values<int64_t>, double, float, bool>;

template <class Stored, class Value>
void assign(PerSample<Stored, Value>& to, const Values<Value>& from) {
  to = {reinterpret_cast<const Stored*>(std::get<0>(from)), std::get<1>(from), std::get<2>(from)};
}

// What calls of the same shapes, strides and dtypes share.
class Plan {
 public:
  Plan(const Sizes& size, bool channels_inner, const std::vector<View>& views) {
    std::copy(size.begin(), size.end(), call_.size);
    call_.channels_inner = channels_inner;
    for (const auto& [slot, tensor, dtype, offset, stride] : views) {
      const int64_t bytes = dtype == kFloat32 ? 4 : dtype == kBool ? 1 : 2;
      call_.present |= 1u << slot;
      call_.operand[slot].dtype = Dtype(dtype);
      for (int axis = 0; axis < kAxes; ++axis)
        call_.operand[slot].stride[axis] = stride[axis] * bytes;
      sources_.push_back({slot, tensor, offset * bytes});
    }
    classify_dtypes();
  }

  Call bind(const std::vector<uintptr_t>& addresses, const Coefficients& coefficients) const {
    Call call = call_;
    for (const auto& [slot, tensor, offset] : sources_)
      call.operand[slot].data = reinterpret_cast<char*>(addresses.at(tensor)) + offset;
    const auto& [row, levels, last, column, t, t_prev, eta, clip, keep] = coefficients;
    call.row = reinterpret_cast<const float*>(row);
    call.levels = reinterpret_cast<const double*>(levels);
    call.last_timestep = last;
    call.column = column;
    assign(call.t, t);
    assign(call.t_prev, t_prev);
    call.eta = eta;
    call.clip = clip;
    call.keep = keep;
    return call;
  }

 private:
  void classify_dtypes() {
    const Dtype head = call_.operand[kLinearHead].dtype, image = call_.operand[kImage].dtype;
    bool common = head == image || image == kFloat32;
    for (const auto& [slot, tensor, offset] : sources_) {
      const Dtype shared = kHeadSlots >> slot & 1 ? head : image;
      common &= slot == kMask || call_.operand[slot].dtype == shared;
    }
    call_.uncommon_dtypes = !common;
    call_.head_dtype = common ? head : kFloat32;
    call_.image_dtype = common ? image : kFloat32;
  }

  Call call_ = {};
  std::vector<std::tuple<int, size_t, int64_t>> sources_;
};

// `terms` is where a forward pass writes the four losses, or a backward pass reads their gradients.
void bind_terms(Call& call, bool backward, const std::array<Values<double>, 3>& weights,
                const std::array<Values<double>, kTerms>& terms, bool per_sample) {
  call.per_sample = per_sample;
  for (int term = 0; term < kTerms; ++term) {
    if (term != kTotal) assign(call.weight[term], weights[term - 1]);
    if (backward)
      assign(call.upstream[term], terms[term]);
    else
      call.loss[term] = reinterpret_cast<float*>(std::get<0>(terms[term]));
  }
}

// Both devices have the same two functions; `Where` is a thread count, or a device and a stream.
template <class Where, class Step, class Loss>
void define_kernels(py::module_ device, Step step, Loss loss) {
  using Addresses = std::vector<uintptr_t>;
  device.def("step", [step](const Plan& plan, const Addresses& addresses,
                            const Coefficients& coefficients, bool backward, Where where) {
    step(plan.bind(addresses, coefficients), backward, where);
  }, py::call_guard<py::gil_scoped_release>());
  device.def("loss", [loss](const Plan& plan, const Addresses& addresses,
                            const Coefficients& coefficients, bool backward, Where where,
                            const std::array<Values<double>, 3>& weights,
                            const std::array<Values<double>, kTerms>& terms, bool per_sample,
                            uintptr_t partials) {
    Call call = plan.bind(addresses, coefficients);
    bind_terms(call, backward, weights, terms, per_sample);
    call.partials = reinterpret_cast<double*>(partials);
    loss(call, backward, where);
  }, py::call_guard<py::gil_scoped_release>());
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init<const Sizes&, bool, const std::vector<View>&>());

#ifdef DK_WITH_CPU
  py::module_ on_cpu = module.def_submodule("cpu");
  define_kernels<int>(on_cpu, cpu::step, cpu::loss);
  on_cpu.def("instruction_sets", cpu::instruction_sets);
  on_cpu.def("use_instruction_set", cpu::use_instruction_set);
#endif

#ifdef DK_WITH_CUDA
  using Where = std::pair<int, uintptr_t>;
  const auto placed = [](auto kernel) {
    return [kernel](const Call& call, bool backward, Where where) {
      kernel(call, backward, {where.first, where.second});
    };
  };
  py::module_ on_cuda = module.def_submodule("cuda");
  define_kernels<Where>(on_cuda, placed(cuda::step), placed(cuda::loss));
  on_cuda.def("obstacle", cuda::obstacle);
  on_cuda.def("partial_count", [](const Plan& plan, const std::vector<uintptr_t>& addresses) {
    return cuda::partial_count(plan.bind(addresses, {}));
  });
#endif
}
