#pragma once

#include <string>

#include "../call.h"

namespace dualkern::cuda {

struct Place {
  int device;
  uintptr_t stream;
};

// Why the kernels cannot run on a device; empty if they can.
std::string obstacle(int device);

// How many doubles a loss needs in Call::partials.
int64_t partial_count(const Call& call, int device);

void step(const Call& call, bool backward, Place place);
void loss(const Call& call, bool backward, Place place);

}  // namespace dualkern::cuda
