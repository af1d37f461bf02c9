// Compiled once for each instruction set, which DK_ISA names.
#include "attention.h"
#include "conv.h"
#include "filter_gradient.h"
#include "norm.h"

namespace dualkern::cpu::DK_ISA {

extern const layers::Kernels layer_kernels = {layers::norm, layers::norm_gradient, layers::conv,
                                              layers::filter_gradient, layers::attention};

}  // namespace dualkern::cpu::DK_ISA
