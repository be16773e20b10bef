// Follows an H.264 or HEVC stream through its headers, without decoding it. It tells in which order FFmpeg shows the
// pictures, and refuses the first picture for which the stream does not bear that out.
#pragma once
#include "bits.h"
#include "runtime/export.h"

enum { MAX_HELD = 16, MAX_SEQUENCE_SETS = 32, MAX_PICTURE_SETS = 256, MAX_VIDEO_SETS = 16 };
enum { MESSAGE_HEAD_BYTES = 40, MASTERING_BYTES = 24 };

// Mirrored in packet.py and bitstream.py.
typedef enum { ORDINARY, RESET, OPEN_ENTRY, LEADING, HIDDEN, ORPHAN } Role;
typedef enum {
  ACCEPTED,
  NO_MEMORY,
  BAD_RECORD,
  BAD_LENGTHS,
  BAD_HEADER,
  NOT_ONE_PICTURE,
  NO_ENTRY,
  NO_PARAMETERS,
  NEW_PARAMETERS,
  INTERLACED,
  RARE_FEATURE,
  SPLICED,
  MISSING_REFERENCE,
  OUT_OF_ORDER,
  FILM_GRAIN,
  ENHANCED,
  FAULTY_ENCODER,
  TURNED,
  RETAGGED,
  REMASTERED,
  HDR_PLUS,
} Refusal;

typedef struct {
  uint8_t* data;
  size_t size, capacity;
} Buffer;

typedef struct {
  int count;
  int64_t at[MAX_HELD + 1];
} Numbers;

typedef struct {
  int frame_number_bits, order_type, order_bits, max_references, reorder_depth;
  bool has_chroma, has_full_chroma, has_separate_planes, is_frames_only, declares_depth, has_order_deltas;
  int non_reference_offset, bottom_offset, cycle_length, cycle[255];
  int delay_bits, time_offset_bits;  // Of the timing message, which tells of fields if it `has_structure`.
  bool has_structure;
} H264Sequence;

typedef struct {
  int references[2], bipred_mode;
  bool has_bottom_order, has_weights, has_redundant_count, has_slice_groups;
} H264Picture;

// Differences from a picture's order: those before it, nearest first, and then those after it.
typedef struct {
  int before, count, deltas[MAX_HELD];
} HevcReferences;

typedef struct {
  int order_bits, reorder_depth, max_pictures, short_term_count, long_term_count, long_term[32];
  bool is_deep, has_separate_planes, has_long_term, has_structure;
  HevcReferences short_term[64];
} HevcSequence;

typedef struct {
  int extra_bits;
  bool has_output_flag;
} HevcPicture;

typedef struct {
  Buffer nal;
  union {
    H264Sequence h264;
    HevcSequence hevc;
  };
} SequenceSet;

typedef struct {
  Buffer nal;
  int sequence;
  union {
    H264Picture h264;
    HevcPicture hevc;
  };
} PictureSet;

// What the last packet held. Mirrored in bitstream.py.
typedef struct {
  Buffer nals;      // With start codes.
  Buffer headers;   // For an entry: every parameter set that a fresh decoder needs.
  Buffer sequence;  // The sequence parameter set in force.
  int64_t order;    // Rises in display order.
  int role, reorder_depth;
} Unit;

typedef struct {
  Unit unit;
  bool is_hevc, is_for_ffmpeg, has_picture, has_ended;  // FFmpeg itself acts on grain, and on marks of interlacing.
  int length_bytes;                                     // 0 where start codes divide a packet.
  Buffer video_sets[MAX_VIDEO_SETS];
  SequenceSet* sequence_sets[MAX_SEQUENCE_SETS];
  PictureSet picture_sets[MAX_PICTURE_SETS];

  // From messages. Only the picture's sequence set tells how to read its timing.
  bool has_timing, has_grain, has_had_grain;
  int x264_build;
  uint8_t timing[MESSAGE_HEAD_BYTES], transfer;
  struct {
    uint8_t display[MASTERING_BYTES], first_display[MASTERING_BYTES];  // Zeros where there is none.
    bool is_display_new, is_dynamic;
  } hdr;

  // Orders count from the last reset.
  int64_t resets, last_shown, anchor_order;
  Numbers unshown;
  Numbers references;  // Frame numbers in H.264, and orders in HEVC.
  struct {
    int frame_number;
    int64_t frames;
    uint32_t long_term;
    bool is_recovery_point;
  } h264;
  struct {
    int64_t entry_order;
    bool leads, leads_first_entry, entry_is_open;
  } hevc;
} Stream;

static inline int find(const Numbers* numbers, int64_t value) {
  for (int index = 0; index < numbers->count; index++) {
    if (numbers->at[index] == value) return index;
  }
  return -1;
}

static inline void drop(Numbers* numbers, int index) {
  for (numbers->count--; index < numbers->count; index++) numbers->at[index] = numbers->at[index + 1];
}

// The order nearest to the anchor's that has these low bits.
static inline int64_t unwrapped(int64_t anchor, uint32_t low, int width) {
  const int64_t span = 1 << width, step = (low - anchor) & (span - 1);
  return anchor + (step > span / 2 || (step == span / 2 && low < (anchor & (span - 1))) ? step - span : step);
}

// The start of a sequence set's usability information, which the two standards share.
static inline void skip_picture_description(Bits* bits) {
  if (flag(bits) && field(bits, 8) == 255) field(bits, 32);  // The pixels' aspect
  if (flag(bits)) flag(bits);                                // Overscan
  if (flag(bits) && field(bits, 5) & 1) field(bits, 24);     // Colours
  if (flag(bits)) skip_golombs(bits, 2);                     // Chroma siting
}

// stream.c
Refusal keep_video_set(Stream*, int id, const uint8_t* nal, size_t size);
Refusal keep_sequence_set(Stream*, int id, const SequenceSet* parsed, const uint8_t* nal, size_t size);
Refusal keep_picture_set(Stream*, int id, const PictureSet* parsed, const uint8_t* nal, size_t size);
Refusal begin_picture(Stream*, Role, int picture_set);
Refusal await_turn(Stream*, int64_t order);
void show_next(Stream*);
void show_all(Stream*);

// sei.c
Refusal read_messages(Stream*, Bits*);
Refusal follow_hdr(Stream*, bool is_first, bool starts_sequence);

// h264.c and hevc.c
Refusal read_h264_nal(Stream*, const uint8_t* nal, size_t size);
Refusal read_hevc_nal(Stream*, const uint8_t* nal, size_t size);
