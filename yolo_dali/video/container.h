// Reads numbers from anywhere in a video file. It is not mapped, since one that shrank would kill the process.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// A walk over a container returns one of these, or the offset at which the structure breaks.
enum { INTACT = -1, CUT_OFF = -2 };
enum { MAX_WINDOW = 1 << 16 };

#define NAME(text) ((uint32_t)text[0] << 24 | (uint32_t)text[1] << 16 | (uint32_t)text[2] << 8 | (uint32_t)text[3])

typedef struct {
  int descriptor;
  int64_t size, start, length;
  uint8_t window[MAX_WINDOW];
} File;

void move_window(File* file, int64_t offset);

// Gives 16 bytes from the offset on, which last until the next call. Outside the file they are zero.
static inline const uint8_t* bytes_at(File* file, int64_t offset) {
  if (offset < file->start || offset > file->start + file->length - 16) move_window(file, offset);
  return file->window + (offset - file->start);
}

// Eight bytes lose their top three bits, so that sums of offsets cannot overflow.
static inline int64_t big(File* file, int64_t offset, int count) {
  const uint8_t* bytes = bytes_at(file, offset);
  uint64_t value = 0;
  for (int index = 0; index < count; index++) value = value << 8 | bytes[index];
  return (int64_t)(value & UINT64_MAX >> 3);
}

static inline int64_t little32(File* file, int64_t offset) { return __builtin_bswap32((uint32_t)big(file, offset, 4)); }

static inline bool is_printable(int64_t name) {
  for (int shift = 0; shift < 32; shift += 8)
    if ((uint8_t)((name >> shift) - ' ') > '~' - ' ') return false;
  return true;
}

// Where a run of 0x00 or of 0xFF ends.
int64_t past_filler(File* file, int64_t offset);
// The next offset with these four bytes, under the mask, or else the file's size.
int64_t find(File* file, int64_t offset, uint32_t wanted, uint32_t mask);

int64_t walk_mp4(File* file), walk_transport_stream(File* file), walk_program_stream(File* file);
