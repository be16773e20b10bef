// H.264's headers, as far as they decide the order of pictures and what these refer to. Numbers in comments are
// clauses of the standard. Only an IDR picture is an entry: a recovery point does not promise an exact picture.
#include "stream.h"

enum { SLICE = 1, IDR_SLICE = 5, SEI = 6, SEQUENCE_SET = 7, PICTURE_SET = 8, END_OF_SEQUENCE = 10, END_OF_STREAM = 11 };
enum { P_SLICE, B_SLICE, I_SLICE };

static bool has_format_fields(uint32_t profile) {
  static const uint8_t profiles[] = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 144, 244};
  for (size_t index = 0; index < sizeof profiles; index++) {
    if (profiles[index] == profile) return true;
  }
  return false;
}

static void skip_scaling_lists(Bits* bits, int lists) {
  for (int list = 0; list < lists; list++) {
    if (!flag(bits)) continue;
    for (int left = list < 6 ? 16 : 64, scale = 8; left && scale; left--) scale = (scale + signed_golomb(bits)) & 255;
  }
}

static bool read_buffer_model(Bits* bits, H264Sequence* sequence) {
  if (!flag(bits)) return false;
  const int buffers = golomb_up_to(bits, 31) + 1;
  field(bits, 8);
  for (int index = 0; index < buffers; index++) skip_golombs(bits, 2), flag(bits);
  field(bits, 5);
  sequence->delay_bits = (int)field(bits, 5) + 1, sequence->delay_bits += (int)field(bits, 5) + 1;
  sequence->time_offset_bits = (int)field(bits, 5);
  return true;
}

// E.1.1. Cameras often cut this part short, which FFmpeg takes as declaring nothing.
static void read_usability(Bits bits, H264Sequence* sequence) {
  skip_picture_description(&bits);
  if (flag(&bits)) field(&bits, 65);  // Timing
  const bool has_buffer_model = read_buffer_model(&bits, sequence);
  if (read_buffer_model(&bits, sequence) || has_buffer_model) flag(&bits);
  sequence->has_structure = flag(&bits);
  if (!flag(&bits)) return;
  flag(&bits), skip_golombs(&bits, 4);
  sequence->reorder_depth = golomb_up_to(&bits, MAX_HELD);
  golomb(&bits);
  sequence->declares_depth = !bits.failed;
}

// 7.3.2.1.1
static Refusal read_sequence_set(Stream* stream, Bits* bits, const uint8_t* nal, size_t size) {
  SequenceSet set = {.h264.has_chroma = true};
  H264Sequence* sequence = &set.h264;
  const uint32_t profile = field(bits, 24) >> 16;
  const int id = golomb_up_to(bits, MAX_SEQUENCE_SETS - 1);
  if (has_format_fields(profile)) {
    const int chroma = golomb_up_to(bits, 3);
    sequence->has_full_chroma = chroma == 3;
    sequence->has_separate_planes = chroma == 3 && flag(bits);
    sequence->has_chroma = chroma && !sequence->has_separate_planes;
    skip_golombs(bits, 2), flag(bits);
    if (flag(bits)) skip_scaling_lists(bits, chroma == 3 ? 12 : 8);
  }
  sequence->frame_number_bits = golomb_up_to(bits, 12) + 4;
  sequence->order_type = golomb_up_to(bits, 2);
  if (sequence->order_type == 0) sequence->order_bits = golomb_up_to(bits, 12) + 4;
  if (sequence->order_type == 1) {
    sequence->has_order_deltas = !flag(bits);
    sequence->non_reference_offset = signed_golomb(bits);
    sequence->bottom_offset = signed_golomb(bits);
    sequence->cycle_length = golomb_up_to(bits, 255);
    for (int index = 0; index < sequence->cycle_length; index++) sequence->cycle[index] = signed_golomb(bits);
  }
  sequence->max_references = golomb_up_to(bits, MAX_HELD);
  flag(bits), skip_golombs(bits, 2);
  sequence->is_frames_only = flag(bits);
  field(bits, sequence->is_frames_only ? 1 : 2);
  if (flag(bits)) skip_golombs(bits, 4);  // Cropping
  if (flag(bits)) read_usability(*bits, sequence);
  return bits->failed ? BAD_HEADER : keep_sequence_set(stream, id, &set, nal, size);
}

// 7.3.2.2
static Refusal read_picture_set(Stream* stream, Bits* bits, const uint8_t* nal, size_t size) {
  PictureSet set = {0};
  H264Picture* picture = &set.h264;
  const int id = golomb_up_to(bits, MAX_PICTURE_SETS - 1);
  set.sequence = golomb_up_to(bits, MAX_SEQUENCE_SETS - 1);
  picture->has_bottom_order = field(bits, 2) & 1;
  picture->has_slice_groups = golomb(bits);
  if (!picture->has_slice_groups) {
    for (int list = 0; list < 2; list++) picture->references[list] = golomb_up_to(bits, 31) + 1;
    picture->has_weights = flag(bits);
    picture->bipred_mode = (int)field(bits, 2);
    skip_golombs(bits, 3);
    picture->has_redundant_count = field(bits, 3) & 1;
  }
  return bits->failed ? BAD_HEADER : keep_picture_set(stream, id, &set, nal, size);
}

// D.1.3. swscale converts such a picture field by field, however it is coded.
static bool is_marked_interlaced(const Stream* stream, const H264Sequence* sequence) {
  if (stream->is_for_ffmpeg || !stream->has_timing || !sequence->has_structure) return false;
  Bits bits = {.at = stream->timing, .end = stream->timing + sizeof stream->timing, .is_unescaped = true};
  field(&bits, sequence->delay_bits);
  const uint32_t structure = field(&bits, 4);  // A frame, either field, both in either order, and then repeats.
  if (structure == 1 || structure == 2) return true;
  for (int clocks = structure > 4 ? 0 : structure ? 2 : 1; clocks--;) {
    if (!flag(&bits)) continue;
    if (field(&bits, 2) == 1) return true;
    if (field(&bits, 17) >> 10 & 1) {  // The whole time, or else as much of it as is flagged.
      field(&bits, 17);
    } else {
      for (int part = 0; part < 3 && flag(&bits); part++) field(&bits, part < 2 ? 6 : 5);
    }
    field(&bits, sequence->delay_bits ? sequence->time_offset_bits : 24);
  }
  return false;
}

// 8.2.1. `frames` is the frame number without its wrapping.
static int64_t read_order(Stream* stream, Bits* bits, const H264Sequence* sequence, bool has_bottom,
                          bool is_reference) {
  const int64_t frames = stream->h264.frames;
  if (sequence->order_type == 2) return 2 * frames - !is_reference;
  int64_t top = 0, bottom_delta = 0;
  if (sequence->order_type == 0) {
    top = unwrapped(stream->anchor_order, field(bits, sequence->order_bits), sequence->order_bits);
    if (is_reference) stream->anchor_order = top;
  } else {
    const int64_t counted = frames - (!is_reference && frames), length = sequence->cycle_length;
    for (int index = 0; index < length; index++)
      top += sequence->cycle[index] * ((counted + length - 1 - index) / length);
    if (!is_reference) top += sequence->non_reference_offset;
    if (sequence->has_order_deltas) top += signed_golomb(bits);
    bottom_delta = sequence->bottom_offset, has_bottom &= sequence->has_order_deltas;
  }
  if (has_bottom) bottom_delta += signed_golomb(bits);
  return bottom_delta < 0 ? top + bottom_delta : top;
}

// 7.3.3.1
static bool names_only_held_pictures(const Stream* stream, Bits* bits, int frame_number, int number_mask) {
  for (int operation; (operation = golomb_up_to(bits, 3)) != 3 && !bits->failed;) {
    const int value = golomb_up_to(bits, operation == 2 ? MAX_HELD : number_mask);
    if (operation < 2) frame_number = (frame_number + (operation ? value + 1 : -value - 1)) & number_mask;
    if (operation < 2 ? find(&stream->references, frame_number) < 0 : !(stream->h264.long_term >> value & 1))
      return false;
  }
  return true;
}

// 7.3.3.2
static void skip_weights(Bits* bits, int references, bool has_chroma) {
  skip_golombs(bits, 1 + has_chroma);
  while (references--) {
    if (flag(bits)) skip_golombs(bits, 2);
    if (has_chroma && flag(bits)) skip_golombs(bits, 4);
  }
}

static Refusal read_reference_lists(const Stream* stream, Bits* bits, const PictureSet* set, int type,
                                    int frame_number) {
  const H264Sequence* sequence = &stream->sequence_sets[set->sequence]->h264;
  const int lists = type == B_SLICE ? 2 : 1, number_mask = (1 << sequence->frame_number_bits) - 1;
  if (type == B_SLICE) flag(bits);
  const bool overrides = flag(bits);
  int references = 0;
  for (int list = 0; list < lists; list++)
    references += overrides ? golomb_up_to(bits, 31) + 1 : set->h264.references[list];
  for (int list = 0; list < lists; list++) {
    if (flag(bits) && !names_only_held_pictures(stream, bits, frame_number, number_mask)) return MISSING_REFERENCE;
  }
  if (type == B_SLICE ? set->h264.bipred_mode == 1 : set->h264.has_weights)
    skip_weights(bits, references, sequence->has_chroma);
  return stream->references.count || stream->h264.long_term ? ACCEPTED : MISSING_REFERENCE;
}

// 8.2.5. `references` has the short-term pictures, oldest first.
static Refusal mark_references(Stream* stream, Bits* bits, const H264Sequence* sequence, bool is_idr,
                               int frame_number) {
  enum { DROP_SHORT = 1, DROP_LONG, MAKE_LONG, LIMIT_LONG, DROP_ALL, KEEP_AS_LONG };
  Numbers* short_term = &stream->references;
  uint32_t* long_term = &stream->h264.long_term;
  const int number_mask = (1 << sequence->frame_number_bits) - 1;
  const int room = sequence->max_references ? sequence->max_references : 1;
  bool is_long_term = false;
  if (is_idr) {
    *long_term = is_long_term = field(bits, 2) & 1;
  } else if (!flag(bits)) {
    if (short_term->count && short_term->count + __builtin_popcount(*long_term) >= room) drop(short_term, 0);
  } else {
    for (int operation; (operation = golomb_up_to(bits, KEEP_AS_LONG));) {
      if (operation == DROP_ALL) return RARE_FEATURE;
      if (operation == DROP_SHORT || operation == MAKE_LONG) {
        const int index = find(short_term, (frame_number - golomb_up_to(bits, number_mask) - 1) & number_mask);
        if (index < 0) return MISSING_REFERENCE;
        drop(short_term, index);
        if (operation == DROP_SHORT) continue;
      }
      const uint32_t slot = 1u << golomb_up_to(bits, MAX_HELD);
      if (operation == DROP_LONG && !(*long_term & slot)) return MISSING_REFERENCE;
      *long_term = operation == DROP_LONG    ? *long_term & ~slot
                   : operation == LIMIT_LONG ? *long_term & (slot - 1)
                                             : *long_term | slot;
      is_long_term |= operation == KEEP_AS_LONG;
    }
  }
  if (!is_long_term) short_term->at[short_term->count++] = frame_number;
  stream->h264.frame_number = frame_number;
  return short_term->count + __builtin_popcount(*long_term) > room ? MISSING_REFERENCE : ACCEPTED;
}

// FFmpeg goes by the declared depth. Without one, it guesses that a B-frame or a gap in the order needs some.
static void learn_depth(Stream* stream, const H264Sequence* sequence, int type, int64_t order) {
  const bool hints = type == B_SLICE || (stream->last_shown > INT64_MIN && order - stream->last_shown > 2);
  const int depth = sequence->declares_depth ? sequence->reorder_depth : hints;
  if (depth > stream->unit.reorder_depth) stream->unit.reorder_depth = depth;
}

// 7.3.3. A picture's first slice speaks for the others.
static Refusal read_slice(Stream* stream, Bits* bits, bool is_idr, bool is_reference) {
  if (golomb(bits)) return stream->has_picture && is_idr == (stream->unit.role == RESET) ? ACCEPTED : NOT_ONE_PICTURE;
  const int type = golomb_up_to(bits, 9) % 5, id = golomb_up_to(bits, MAX_PICTURE_SETS - 1);
  if (bits->failed || (is_idr && !is_reference)) return BAD_HEADER;
  Refusal refusal = begin_picture(stream, is_idr ? RESET : ORDINARY, id);
  if (refusal) return refusal;
  const PictureSet* set = &stream->picture_sets[id];
  const H264Sequence* sequence = &stream->sequence_sets[set->sequence]->h264;
  if (type > I_SLICE || set->h264.has_slice_groups) return RARE_FEATURE;
  // FFmpeg copies the mistakes of these builds, but only a decoder that has had the first packet knows of them.
  if (stream->x264_build && stream->x264_build <= (sequence->has_full_chroma ? 150 : 33)) return FAULTY_ENCODER;

  if (sequence->has_separate_planes) field(bits, 2);
  const int frame_number = (int)field(bits, sequence->frame_number_bits);
  if ((!sequence->is_frames_only && flag(bits)) || is_marked_interlaced(stream, sequence)) return INTERLACED;
  const int expected = is_idr ? 0 : (stream->h264.frame_number + 1) & ((1 << sequence->frame_number_bits) - 1);
  if (frame_number != expected) return MISSING_REFERENCE;
  if (is_idr) golomb(bits), stream->h264.frames = stream->h264.long_term = 0;
  const int64_t order = read_order(stream, bits, sequence, set->h264.has_bottom_order, is_reference);
  stream->h264.frames += is_reference;
  if (set->h264.has_redundant_count && golomb(bits)) return RARE_FEATURE;
  if (type != I_SLICE) refusal = read_reference_lists(stream, bits, set, type, frame_number);
  if (is_reference && !refusal) refusal = mark_references(stream, bits, sequence, is_idr, frame_number);
  if (bits->failed || refusal) return bits->failed ? BAD_HEADER : refusal;

  if (stream->h264.is_recovery_point) show_all(stream);  // FFmpeg lets nothing overtake the pictures before one.
  stream->h264.is_recovery_point = false;
  learn_depth(stream, sequence, type, order);
  return await_turn(stream, order);
}

Refusal read_h264_nal(Stream* stream, const uint8_t* nal, size_t size) {
  Bits bits = bits_of(nal + 1, size - 1);
  const int type = nal[0] & 31;
  if (type == SLICE || type == IDR_SLICE) return read_slice(stream, &bits, type == IDR_SLICE, nal[0] >> 5 & 3);
  if (type == SEQUENCE_SET) return read_sequence_set(stream, &bits, nal, size);
  if (type == PICTURE_SET) return read_picture_set(stream, &bits, nal, size);
  if (type == SEI) return read_messages(stream, &bits);
  stream->has_ended |= type == END_OF_SEQUENCE || type == END_OF_STREAM;
  return ACCEPTED;
}
