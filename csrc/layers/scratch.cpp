#include <stdlib.h>

#include <memory>
#include <new>

#include "../cpu/api.h"
#include "layers.h"

namespace dualkern::layers {
namespace {

thread_local std::unique_ptr<void, void (*)(void*)> memory(nullptr, free);
thread_local int64_t capacity = 0;

}  // namespace

float* scratch(int64_t floats) {
  if (floats * 4 > capacity) {
    const int64_t bytes = (floats * 4 + cpu::kHugePage - 1) / cpu::kHugePage * cpu::kHugePage;
    memory.reset(), capacity = 0;
    memory.reset(aligned_alloc(cpu::kHugePage, bytes));
    if (!memory) throw std::bad_alloc();
    cpu::ask_for_huge_pages(reinterpret_cast<uintptr_t>(memory.get()), capacity = bytes);
  }
  return static_cast<float*>(memory.get());
}

int64_t scratch_bytes() { return capacity; }

}  // namespace dualkern::layers
