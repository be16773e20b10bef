// HEVC's headers, as far as they decide the order of pictures and what these refer to. Numbers in comments are
// clauses of the standard.
#include "stream.h"

enum { RADL = 6, RASL = 8, RESERVED = 10, BLA = 16, IDR = 19, CRA = 21 };
enum { VIDEO_SET = 32, SEQUENCE_SET, PICTURE_SET, END_OF_SEQUENCE = 36, END_OF_STREAM, PREFIX_SEI = 39 };

// 7.3.3
static void skip_profile(Bits* bits, int sublayers) {
  field(bits, 96);
  const uint32_t present = sublayers ? field(bits, 16) : 0;
  for (int layer = 0; layer < sublayers; layer++) {
    field(bits, 88 * (present >> (15 - 2 * layer) & 1) + 8 * (present >> (14 - 2 * layer) & 1));
  }
}

// 7.3.4
static void skip_scaling_lists(Bits* bits) {
  for (int size = 0; size < 4; size++) {
    for (int list = 0; list < (size == 3 ? 2 : 6); list++)
      skip_golombs(bits, flag(bits) ? (size ? 64 : 16) + (size > 1) : 1);
  }
}

static void add_delta(Bits* bits, HevcReferences* set, int delta) {
  if (!delta) return;
  bits->failed |= set->count == MAX_HELD;
  if (bits->failed) return;
  int place = delta < 0 ? set->before++ : set->count;
  for (int index = set->count++; index > place; index--) set->deltas[index] = set->deltas[index - 1];
  const int first = delta < 0 ? 0 : set->before, sign = delta < 0 ? -1 : 1;
  for (; place > first && sign * set->deltas[place - 1] > sign * delta; place--)
    set->deltas[place] = set->deltas[place - 1];
  set->deltas[place] = delta;
}

// 7.3.7 and 7.4.8. A slice's own set has the index after the sequence's last.
static HevcReferences read_short_term(Bits* bits, const HevcSequence* sequence, int index) {
  HevcReferences set = {0};
  if (index && flag(bits)) {
    const int back = index == sequence->short_term_count ? golomb_up_to(bits, index - 1) + 1 : 1;
    const HevcReferences* model = &sequence->short_term[index - back];
    const int sign = flag(bits) ? -1 : 1, shift = sign * (golomb_up_to(bits, INT16_MAX) + 1);
    for (int entry = 0; entry <= model->count; entry++) {
      const bool is_used = flag(bits);
      if (is_used || flag(bits)) add_delta(bits, &set, shift + (entry < model->count ? model->deltas[entry] : 0));
    }
    return set;
  }
  const int before = golomb_up_to(bits, MAX_HELD), after = golomb_up_to(bits, MAX_HELD);
  for (int entry = 0, distance = 0; entry < before + after; entry++) {
    distance = (entry == before ? 0 : distance) + golomb_up_to(bits, INT16_MAX) + 1;
    add_delta(bits, &set, entry < before ? -distance : distance);
    flag(bits);
  }
  return set;
}

// E.2.1
static bool announces_structure(Bits bits) {
  if (!(field(&bits, 3) & 1)) return false;
  skip_picture_description(&bits);
  return field(&bits, 3) & 1;
}

// D.2.3. These structures are single fields, and swscale converts those in another way.
static bool is_marked_interlaced(const Stream* stream, const HevcSequence* sequence) {
  const int structure = stream->timing[0] >> 4;
  return !stream->is_for_ffmpeg && stream->has_timing && sequence->has_structure &&
         (structure == 1 || structure == 2 || structure >= 9);
}

// 7.3.2.2.1
static Refusal read_sequence_set(Stream* stream, Bits* bits, const uint8_t* nal, size_t size) {
  SequenceSet set = {.hevc = {0}};
  HevcSequence* sequence = &set.hevc;
  const int sublayers = field(bits, 8) >> 1 & 7;
  skip_profile(bits, sublayers);
  const int id = golomb_up_to(bits, 15);
  sequence->has_separate_planes = golomb(bits) == 3 && flag(bits);
  skip_golombs(bits, 2);
  if (flag(bits)) skip_golombs(bits, 4);  // Cropping
  sequence->is_deep = golomb(bits) > 0;
  golomb(bits);
  sequence->order_bits = golomb_up_to(bits, 12) + 4;
  for (int layer = flag(bits) ? 0 : sublayers; layer <= sublayers; layer++) {
    sequence->max_pictures = golomb_up_to(bits, MAX_HELD - 1) + 1;
    sequence->reorder_depth = golomb_up_to(bits, MAX_HELD - 1);
    golomb(bits);
  }
  skip_golombs(bits, 6);
  const bool is_scaled = flag(bits);
  if (is_scaled && flag(bits)) skip_scaling_lists(bits);
  if (field(bits, 3) & 1) field(bits, 8), skip_golombs(bits, 2), flag(bits);  // Raw samples
  sequence->short_term_count = golomb_up_to(bits, 64);
  for (int index = 0; index < sequence->short_term_count; index++) {
    sequence->short_term[index] = read_short_term(bits, sequence, index);
  }
  sequence->has_long_term = flag(bits);
  if (sequence->has_long_term) sequence->long_term_count = golomb_up_to(bits, 32);
  for (int index = 0; index < sequence->long_term_count; index++) {
    sequence->long_term[index] = (int)(field(bits, sequence->order_bits + 1) >> 1);
  }
  sequence->has_structure = announces_structure(*bits);
  return bits->failed ? BAD_HEADER : keep_sequence_set(stream, id, &set, nal, size);
}

// 7.3.2.3.1
static Refusal read_picture_set(Stream* stream, Bits* bits, const uint8_t* nal, size_t size) {
  PictureSet set = {0};
  const int id = golomb_up_to(bits, 63);
  set.sequence = golomb_up_to(bits, 15);
  set.hevc.has_output_flag = field(bits, 2) & 1;
  set.hevc.extra_bits = (int)field(bits, 3);
  return bits->failed ? BAD_HEADER : keep_picture_set(stream, id, &set, nal, size);
}

// Moves the held picture with this order, in the bits of the mask, to those that are kept.
static bool keep(Numbers* held, Numbers* kept, int64_t order, int64_t mask) {
  for (int index = 0; index < held->count; index++) {
    if ((held->at[index] ^ order) & mask) continue;
    kept->at[kept->count++] = held->at[index];
    drop(held, index);
    return true;
  }
  return false;
}

// 8.3.2. Returns whether every picture that is named was there. All others are dropped.
static bool read_references(Stream* stream, Bits* bits, const HevcSequence* sequence, int64_t order) {
  HevcReferences set;
  if (flag(bits)) {
    const int index = (int)field(bits, index_width(sequence->short_term_count));
    bits->failed |= index >= sequence->short_term_count;
    set = sequence->short_term[index];
  } else {
    set = read_short_term(bits, sequence, sequence->short_term_count);
  }
  Numbers held = stream->references, *kept = &stream->references;
  bool has_all = true;
  kept->count = 0;
  for (int entry = 0; entry < set.count; entry++) has_all &= keep(&held, kept, order + set.deltas[entry], -1);
  if (!sequence->has_long_term) return has_all;

  const int listed = sequence->long_term_count ? golomb_up_to(bits, sequence->long_term_count) : 0;
  const int count = listed + golomb_up_to(bits, MAX_HELD);
  const int64_t span = 1 << sequence->order_bits;
  for (int64_t entry = 0, cycles = 0; entry < count; entry++) {
    const int64_t low = entry < listed
                            ? (uint32_t)sequence->long_term[field(bits, index_width(sequence->long_term_count))]
                            : field(bits, sequence->order_bits + 1) >> 1;
    const bool is_whole = flag(bits);
    cycles = (entry == listed ? 0 : cycles) + (is_whole ? golomb(bits) : 0);
    has_all &= keep(&held, kept, (order & -span) - cycles * span + low, is_whole ? -1 : span - 1);
  }
  return has_all;
}

// A file is cut at its entries, so pictures must keep to the side of one that their type claims.
static Refusal follow_entry(Stream* stream, Role role, int64_t order) {
  if (role == RESET || role == OPEN_ENTRY) {
    show_all(stream);
    stream->hevc.entry_order = order, stream->hevc.leads = true, stream->hevc.entry_is_open = role == OPEN_ENTRY;
    return ACCEPTED;
  }
  if (role != ORDINARY) return stream->hevc.leads && order < stream->hevc.entry_order ? ACCEPTED : OUT_OF_ORDER;
  if (stream->hevc.leads) stream->references = (Numbers){1, {stream->hevc.entry_order}};
  stream->hevc.leads = false;
  return order > stream->hevc.entry_order ? ACCEPTED : OUT_OF_ORDER;
}

// C.5.2.2: a full decoder shows pictures early.
static void make_room(Stream* stream, int max_pictures) {
  for (;;) {
    int held = stream->references.count;
    for (int index = 0; index < stream->unshown.count; index++)
      held += find(&stream->references, stream->unshown.at[index]) < 0;
    if (held <= max_pictures || !stream->unshown.count) return;
    show_next(stream);
  }
}

static Role role_of(const Stream* stream, int type) {
  if (type >= IDR) return type == CRA ? OPEN_ENTRY : RESET;
  return type < RADL ? ORDINARY : type >= RASL && stream->hevc.leads_first_entry ? ORPHAN : LEADING;
}

// 7.3.6.1. A picture's first slice speaks for the others.
static Refusal read_slice(Stream* stream, Bits* bits, int type, bool is_lowest_sublayer) {
  if (type > CRA || (type >= RESERVED && type < IDR)) return type >= BLA && type < IDR ? SPLICED : RARE_FEATURE;
  const Role role = role_of(stream, type);
  if (!flag(bits)) return stream->has_picture && stream->unit.role == (int)role ? ACCEPTED : NOT_ONE_PICTURE;
  const bool is_first = !stream->resets, drops_unshown = type >= IDR && flag(bits);
  const int id = golomb_up_to(bits, 63);
  if (bits->failed) return BAD_HEADER;
  if (role == RESET && drops_unshown && !is_first && stream->unit.reorder_depth) return SPLICED;
  if (type >= RASL && type < RESERVED && !stream->hevc.entry_is_open) return MISSING_REFERENCE;
  Refusal refusal = begin_picture(stream, role, id);
  if (refusal) return refusal;
  const PictureSet* set = &stream->picture_sets[id];
  const HevcSequence* sequence = &stream->sequence_sets[set->sequence]->hevc;
  if (is_marked_interlaced(stream, sequence)) return INTERLACED;
  if (sequence->is_deep && (refusal = follow_hdr(stream, is_first, is_first || role == RESET))) return refusal;
  if (type >= IDR) stream->hevc.leads_first_entry = is_first;

  field(bits, set->hevc.extra_bits), golomb_up_to(bits, 2);
  if (set->hevc.has_output_flag && !flag(bits)) return RARE_FEATURE;
  if (sequence->has_separate_planes) field(bits, 2);
  const uint32_t low = role == RESET ? 0 : field(bits, sequence->order_bits);
  const int64_t order = is_first ? low : unwrapped(stream->anchor_order, low, sequence->order_bits);
  if (is_lowest_sublayer && (type >= IDR || (type < RADL && type & 1))) stream->anchor_order = order;
  refusal = follow_entry(stream, role, order);
  if (!refusal && role != RESET && role != ORPHAN && !is_first && !read_references(stream, bits, sequence, order)) {
    refusal = MISSING_REFERENCE;
  }
  if (bits->failed || refusal || role == ORPHAN) return bits->failed ? BAD_HEADER : refusal;

  if (stream->references.count >= MAX_HELD) return BAD_HEADER;
  stream->references.at[stream->references.count++] = order;
  stream->unit.reorder_depth = sequence->reorder_depth;
  refusal = await_turn(stream, order);
  make_room(stream, sequence->max_pictures);
  return refusal;
}

Refusal read_hevc_nal(Stream* stream, const uint8_t* nal, size_t size) {
  Bits bits = bits_of(nal + 2, size - 2);
  const int type = nal[0] >> 1 & 63;
  if (type < VIDEO_SET) return read_slice(stream, &bits, type, (nal[1] & 7) == 1);
  if (type == VIDEO_SET) return keep_video_set(stream, (int)field(&bits, 4), nal, size);
  if (type == SEQUENCE_SET) return read_sequence_set(stream, &bits, nal, size);
  if (type == PICTURE_SET) return read_picture_set(stream, &bits, nal, size);
  if (type == PREFIX_SEI) return read_messages(stream, &bits);
  stream->has_ended |= type == END_OF_SEQUENCE || type == END_OF_STREAM;
  return ACCEPTED;
}
