// What jpeg.c tells jpeg.cu about a file. NVRTC reads this too, and has no system headers.
#pragma once

enum { STRETCH_BYTES = 128, GROUP_STRETCHES = 64, QUICK_BITS = 9 };

// An entry of `quick` is a code's length times 256, plus its symbol. It is 0 where the code is longer.
typedef struct {
  unsigned short quick[1 << QUICK_BITS];
  int ends[17];     // By length: the first 16 bits that start no code of that length or less.
  int offsets[17];  // By length: from a code to its symbol's index.
  unsigned char symbols[256];
} Huffman;

typedef struct {
  int height, width;
  int down, across, first_block;  // Its blocks within an MCU.
  unsigned short quantisers[64];  // In zigzag order.
  Huffman dc, ac;
} Component;

// A part of the scan that one thread walks. It ends where the next begins, and lies within one restart interval.
typedef struct {
  int first_byte;
  int end_block;  // Of its interval.
} Stretch;

typedef struct {
  // Where things start: in bytes among the uploaded data, and in their own units within the batch's other buffers.
  long long scan_at, stretches_at, first_walk, first_group, first_block, first_sample;
  int stretch_count;  // There is one more at either end.
  int is_video;       // Then it is decoded as FFmpeg does, and not as libjpeg does.
  int component_count, mcus_across, mcu_blocks;
  unsigned block_components;  // Two bits for each block of an MCU.
  Component components[3];
} Plan;
