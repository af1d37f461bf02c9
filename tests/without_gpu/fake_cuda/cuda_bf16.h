#pragma once

#include <stdint.h>

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline uint16_t __float2bfloat16_rn(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value), kept = bits >> 16,
                 lost = bits & 0xffff;
  return value != value ? 0x7fff : kept + (lost > 0x8000 || (lost == 0x8000 && kept % 2));
}

inline uint16_t __bfloat16_as_ushort(uint16_t bits) { return bits; }
