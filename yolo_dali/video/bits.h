// Reads the fields of an H.264 or HEVC header. A read past the end, or out of range, gives 0 and sets `failed`.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
  const uint8_t *at, *end;
  int zeros, byte, bits_left;
  bool failed, is_unescaped;
} Bits;

static inline Bits bits_of(const uint8_t* data, size_t size) { return (Bits){.at = data, .end = data + size}; }

static inline bool flag(Bits* bits) {
  if (!bits->bits_left) {
    const bool is_escape = !bits->is_unescaped && bits->zeros >= 2 && bits->at < bits->end && *bits->at == 3;
    if (is_escape) bits->at++, bits->zeros = 0;
    bits->failed |= bits->at == bits->end;
    if (bits->failed) return false;
    bits->byte = *bits->at++, bits->bits_left = 8;
    bits->zeros = bits->byte ? 0 : bits->zeros + 1;
  }
  return bits->byte >> --bits->bits_left & 1;
}

// Of a field wider than 32 bits, it returns the last 32.
static inline uint32_t field(Bits* bits, int width) {
  uint32_t value = 0;
  while (width-- > 0) value = value << 1 | flag(bits);
  return value;
}

static inline uint32_t golomb(Bits* bits) {
  int zeros = 0;
  while (!flag(bits)) {
    if (++zeros == 32) return bits->failed = true, 0;
  }
  return (1u << zeros) - 1 + field(bits, zeros);
}

static inline int golomb_up_to(Bits* bits, int most) {
  const uint32_t value = golomb(bits);
  if (most < 0 || value > (uint32_t)most) return bits->failed = true, 0;
  return (int)value;
}

static inline int signed_golomb(Bits* bits) {
  const int value = golomb_up_to(bits, 1 << 20);
  return value & 1 ? (value + 1) / 2 : -value / 2;
}

static inline void skip_golombs(Bits* bits, int count) {
  while (count-- > 0) golomb(bits);
}

// The width of a field that picks one of `count` things.
static inline int index_width(int count) { return count > 1 ? 32 - __builtin_clz((unsigned)count - 1) : 0; }
