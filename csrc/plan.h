// A call with everything but its addresses, made once and bound to them at each launch.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

#include "call.h"

namespace dualkern {

using Addresses = std::vector<uintptr_t>;  // one for each of the call's tensors; 0 where absent

class Plan {
 public:
  using Sizes = std::array<int64_t, kAxes>;
  // Slot, index of its tensor, dtype, then its offset and strides in elements.
  using View = std::tuple<int, size_t, int, int64_t, Sizes>;
  // Index of a tensor, its stride, and a constant.
  template <class Value>
  using Values = std::tuple<size_t, int64_t, Value>;
  // Indices of the row and the levels; last timestep, column, t, t_prev, eta, clip and keep.
  using Coefficients = std::tuple<size_t, size_t, int64_t, int, Values<int64_t>, Values<int64_t>,
                                  double, float, bool>;

  // `terms` is where a forward loss writes its results, or a backward one reads their gradients.
  Plan(const Sizes& size, bool channels_inner, const std::vector<View>& views,
       const Coefficients& coefficients, const std::vector<Values<double>>& weights,
       const std::vector<Values<double>>& terms, bool per_sample, bool backward)
      : backward(backward), views_(views), weights_(weights), terms_(terms) {
    std::copy(size.begin(), size.end(), call_.size);
    call_.channels_inner = channels_inner;
    call_.per_sample = per_sample;
    std::tie(row_, levels_, call_.last_timestep, call_.column, t_, t_prev_, call_.eta, call_.clip,
             call_.keep) = coefficients;
    for (const auto& [slot, tensor, dtype, offset, stride] : views) {
      call_.present |= 1u << slot;
      call_.operand[slot].dtype = Dtype(dtype);
      for (int axis = 0; axis < kAxes; ++axis)
        call_.operand[slot].stride[axis] = stride[axis] * size_of(Dtype(dtype));
    }
    classify_dtypes();
  }

  Call bind(const Addresses& addresses) const {
    Call call = call_;
    const auto point = [&](auto*& pointer, size_t tensor, int64_t offset = 0) {
      pointer = reinterpret_cast<std::decay_t<decltype(pointer)>>(addresses.at(tensor) + offset);
    };
    const auto assign = [&](auto& to, const auto& from) {
      point(to.data, std::get<0>(from));
      to.stride = std::get<1>(from);
      to.constant = std::get<2>(from);
    };
    for (const auto& [slot, tensor, dtype, offset, stride] : views_)
      point(call.operand[slot].data, tensor, offset * size_of(Dtype(dtype)));
    point(call.row, row_);
    point(call.levels, levels_);
    assign(call.t, t_);
    assign(call.t_prev, t_prev_);
    for (size_t term = 0; term < terms_.size(); ++term) {
      if (term != kTotal) assign(call.weight[term], weights_.at(term - 1));
      if (backward)
        assign(call.upstream[term], terms_[term]);
      else
        point(call.loss[term], std::get<0>(terms_[term]));
    }
    return call;
  }

  bool is_loss() const { return !terms_.empty(); }

  const bool backward;

 private:
  void classify_dtypes() {
    const Dtype head = call_.operand[kLinearHead].dtype, image = call_.operand[kImage].dtype;
    bool common = head == image || image == kFloat32;
    for (const auto& [slot, tensor, dtype, offset, stride] : views_)
      common &= slot == kMask || dtype == (kHeadSlots >> slot & 1 ? head : image);
    call_.uncommon_dtypes = !common;
    call_.head_dtype = common ? head : kFloat32;
    call_.image_dtype = common ? image : kFloat32;
  }

  Call call_ = {};
  std::vector<View> views_;
  std::vector<Values<double>> weights_, terms_;
  Values<int64_t> t_, t_prev_;
  size_t row_, levels_;
};

}  // namespace dualkern
