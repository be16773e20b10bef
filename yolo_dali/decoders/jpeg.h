// Makes JPEG files ready for the card. It takes only what it is sure that libjpeg reads in the same way, or for the
// frames of a video, FFmpeg.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "jpeg_plan.h"

// Mirrored in jpeg_decoder.py.
typedef enum {
  TAKEN,
  UNREADABLE,
  NOT_JPEG,
  TOO_LARGE,
  PROGRESSIVE,
  RARE_CODING,
  RARE_COLOURS,
  SEPARATE_SCANS,
  NO_TABLES,
  BROKEN_HEADER,
  CUT_OFF,
  STRAY_MARKER,
  RARE_SAMPLING,
  ODD_SIZE,
  FIELDS,
  INSTRUCTION,
  NO_ROOM,
} JpegRefusal;

// Mirrored in pictures.py.
enum { JPEG_GREY = 3, JPEG_444, JPEG_422, JPEG_440, JPEG_420, YUV_422, YUV_420 };

typedef struct {
  int layout, blocks, interval_blocks;
  size_t exif_size, scan_start;
  bool has_own_codes, lacks_codes;  // In a video: it replaces a standard Huffman table, and it relies on one.
} Headers;

// Fills in all of the plan but its places and `stretch_count`, and moves a still image's APP1 segments to the start of
// the file.
JpegRefusal read_headers(uint8_t* file, size_t size, bool is_video, Plan* plan, Headers* headers);

static inline int divide_up(int value, int step) { return (value + step - 1) / step; }
