// What H.264 and HEVC share: dividing packets, keeping parameter sets, and the queue of pictures to be shown.
#define _GNU_SOURCE
#include "stream.h"

#include <stdlib.h>
#include <string.h>

static const uint8_t START_CODE[] = {0, 0, 1};
static const int DOLBY_VISION = 62;  // HEVC's unit types from here on
static const int64_t ORDERS_PER_RESET = (int64_t)1 << 33;

static bool append(Buffer* buffer, const uint8_t* data, size_t size) {
  if (buffer->size + size > buffer->capacity) {
    uint8_t* larger = realloc(buffer->data, 2 * (buffer->size + size));
    if (!larger) return false;
    buffer->data = larger, buffer->capacity = 2 * (buffer->size + size);
  }
  if (size) memcpy(buffer->data + buffer->size, data, size);
  buffer->size += size;
  return true;
}

static bool append_nal(Buffer* buffer, const uint8_t* nal, size_t size) {
  return !size || (append(buffer, START_CODE, sizeof START_CODE) && append(buffer, nal, size));
}

static Refusal replace(Buffer* buffer, const uint8_t* data, size_t size) {
  buffer->size = 0;
  return append(buffer, data, size) ? ACCEPTED : NO_MEMORY;
}

static bool equals(const Buffer* buffer, const uint8_t* data, size_t size) {
  return buffer->size == size && !memcmp(buffer->data, data, size);
}

Refusal keep_video_set(Stream* stream, int id, const uint8_t* nal, size_t size) {
  return replace(&stream->video_sets[id], nal, size);
}

Refusal keep_sequence_set(Stream* stream, int id, const SequenceSet* parsed, const uint8_t* nal, size_t size) {
  SequenceSet** set = &stream->sequence_sets[id];
  if (!*set && !(*set = calloc(1, sizeof **set))) return NO_MEMORY;
  if (equals(&(*set)->nal, nal, size)) return ACCEPTED;
  // Decoders disagree on what a picture set means once its sequence set has changed.
  for (PictureSet* user = stream->picture_sets; user < stream->picture_sets + MAX_PICTURE_SETS; user++) {
    if (user->sequence == id) user->nal.size = 0;
  }
  const Buffer buffer = (*set)->nal;
  **set = *parsed, (*set)->nal = buffer;
  return replace(&(*set)->nal, nal, size);
}

Refusal keep_picture_set(Stream* stream, int id, const PictureSet* parsed, const uint8_t* nal, size_t size) {
  PictureSet* set = &stream->picture_sets[id];
  const Buffer buffer = set->nal;
  *set = *parsed, set->nal = buffer;
  return replace(&set->nal, nal, stream->sequence_sets[set->sequence] ? size : 0);
}

static Refusal gather_headers(Stream* stream, int sequence) {
  Unit* unit = &stream->unit;
  bool fits = true;
  for (const Buffer* set = stream->video_sets; set < stream->video_sets + MAX_VIDEO_SETS; set++) {
    fits &= append_nal(&unit->headers, set->data, set->size);
  }
  fits &= append_nal(&unit->headers, unit->sequence.data, unit->sequence.size);
  for (const PictureSet* set = stream->picture_sets; set < stream->picture_sets + MAX_PICTURE_SETS; set++) {
    if (set->sequence == sequence) fits &= append_nal(&unit->headers, set->nal.data, set->nal.size);
  }
  return fits ? ACCEPTED : NO_MEMORY;
}

// Once a picture is accepted, its picture set and its sequence set can be read.
Refusal begin_picture(Stream* stream, Role role, int picture_set) {
  const PictureSet* set = &stream->picture_sets[picture_set];
  const bool is_entry = role == RESET || role == OPEN_ENTRY, starts_afresh = role == RESET || !stream->resets;
  if (stream->has_picture) return NOT_ONE_PICTURE;
  if (!stream->resets && !is_entry) return NO_ENTRY;
  if (stream->has_ended && !starts_afresh) return SPLICED;
  if (!set->nal.size) return NO_PARAMETERS;
  stream->has_picture = true, stream->has_ended = false, stream->unit.role = role;

  const Buffer* sequence = &stream->sequence_sets[set->sequence]->nal;
  if (starts_afresh) {
    stream->resets++, stream->last_shown = INT64_MIN, stream->anchor_order = 0;
    stream->unshown.count = stream->references.count = 0;
    if (replace(&stream->unit.sequence, sequence->data, sequence->size)) return NO_MEMORY;
  }
  if (!equals(&stream->unit.sequence, sequence->data, sequence->size)) return NEW_PARAMETERS;
  // Grain may last from an earlier message, which a decoder that started here would not know.
  return is_entry && stream->has_grain == stream->has_had_grain ? gather_headers(stream, set->sequence) : ACCEPTED;
}

// FFmpeg drops or misplaces a picture that comes after its turn.
Refusal await_turn(Stream* stream, int64_t order) {
  if (order <= stream->last_shown || find(&stream->unshown, order) >= 0) return OUT_OF_ORDER;
  if (order < INT32_MIN || order > INT32_MAX || stream->resets >= INT64_MAX / ORDERS_PER_RESET) return OUT_OF_ORDER;
  stream->unshown.at[stream->unshown.count++] = order;
  stream->unit.order = stream->resets * ORDERS_PER_RESET + order;
  while (stream->unshown.count > stream->unit.reorder_depth) show_next(stream);
  return ACCEPTED;
}

void show_next(Stream* stream) {
  Numbers* unshown = &stream->unshown;
  int next = 0;
  for (int index = 1; index < unshown->count; index++) {
    if (unshown->at[index] < unshown->at[next]) next = index;
  }
  stream->last_shown = unshown->at[next];
  drop(unshown, next);
}

void show_all(Stream* stream) {
  while (stream->unshown.count) show_next(stream);
}

static Refusal read_nal(Stream* stream, const uint8_t* nal, size_t size) {
  size_t unpadded = size;
  while (unpadded && !nal[unpadded - 1]) unpadded--;
  if (unpadded < (stream->is_hevc ? 2u : 1u)) return ACCEPTED;
  if (stream->is_hevc && (nal[0] & 1 || nal[1] >> 3)) return ACCEPTED;  // Not in the base layer.
  if (stream->is_hevc && nal[0] >> 1 >= DOLBY_VISION) return ACCEPTED;  // It changes none of OpenCV's pixels.
  if (!append_nal(&stream->unit.nals, nal, size)) return NO_MEMORY;
  return (stream->is_hevc ? read_hevc_nal : read_h264_nal)(stream, nal, unpadded);
}

// Reads up to `count` units that each follow their length, and moves `at` past them.
static Refusal read_sized(Stream* stream, const uint8_t** at, const uint8_t* end, int length_bytes, size_t count) {
  Refusal refusal = ACCEPTED;
  for (; !refusal && count && end - *at >= length_bytes; count--) {
    size_t size = 0;
    for (int index = 0; index < length_bytes; index++) size = size << 8 | *(*at)++;
    if (size < (stream->is_hevc ? 2u : 1u) || size > (size_t)(end - *at)) return BAD_LENGTHS;
    refusal = read_nal(stream, *at, size);
    *at += size;
  }
  return refusal;
}

static const uint8_t* next_start_code(const uint8_t* at, const uint8_t* end) {
  for (const uint8_t* one = at; one < end && (one = memchr(one, 1, (size_t)(end - one))); one++) {
    if (one - at >= 2 && !one[-1] && !one[-2]) return one - 2;
  }
  return end;
}

static Refusal read_delimited(Stream* stream, const uint8_t* at, const uint8_t* end) {
  Refusal refusal = ACCEPTED;
  for (at = next_start_code(at, end); !refusal && at < end;) {
    const uint8_t* nal = at + sizeof START_CODE;
    at = next_start_code(nal, end);
    refusal = read_nal(stream, nal, (size_t)(at - nal));
  }
  return refusal;
}

// `reorder_depth` is what FFmpeg has made of the stream when it starts to decode.
EXPORT Stream* stream_open(bool is_hevc, bool is_for_ffmpeg, int reorder_depth) {
  Stream* stream = calloc(1, sizeof *stream);
  if (!stream) return NULL;
  stream->is_hevc = is_hevc, stream->is_for_ffmpeg = is_for_ffmpeg;
  stream->unit.reorder_depth = reorder_depth < 0 ? 0 : reorder_depth > MAX_HELD ? MAX_HELD : reorder_depth;
  return stream;
}

// Takes the container's extradata: an avcC or hvcC record, or parameter sets behind start codes.
EXPORT Refusal stream_configure(Stream* stream, const uint8_t* record, size_t size) {
  const uint8_t* end = record + size;
  if (!size || record[0] != 1) return read_delimited(stream, record, end);
  if (size < (stream->is_hevc ? 23u : 7u)) return BAD_RECORD;
  stream->length_bytes = (record[stream->is_hevc ? 21 : 4] & 3) + 1;
  const uint8_t* at = record + (stream->is_hevc ? 23 : 5);
  for (int group = 0; group < (stream->is_hevc ? record[22] : 2); group++) {
    if (end - at < (stream->is_hevc ? 3 : 1)) return BAD_RECORD;
    const int count = stream->is_hevc ? at[1] << 8 | at[2] : group ? at[0] : at[0] & 31;
    at += stream->is_hevc ? 3 : 1;
    const Refusal refusal = read_sized(stream, &at, end, 2, (size_t)count);
    if (refusal) return refusal == BAD_LENGTHS ? BAD_RECORD : refusal;
  }
  return ACCEPTED;
}

// Fills the stream's unit. After a refusal, the stream is good only for closing.
EXPORT Refusal stream_read(Stream* stream, const uint8_t* packet, size_t size) {
  const uint8_t* end = packet + size;
  stream->unit.nals.size = stream->unit.headers.size = 0;
  stream->has_picture = stream->has_timing = stream->has_grain = false;
  const Refusal refusal = stream->length_bytes ? read_sized(stream, &packet, end, stream->length_bytes, size)
                                               : read_delimited(stream, packet, end);
  return refusal || stream->has_picture ? refusal : NOT_ONE_PICTURE;
}

EXPORT void stream_close(Stream* stream) {
  for (int id = 0; id < MAX_VIDEO_SETS; id++) free(stream->video_sets[id].data);
  for (int id = 0; id < MAX_PICTURE_SETS; id++) free(stream->picture_sets[id].nal.data);
  for (int id = 0; id < MAX_SEQUENCE_SETS; id++) {
    if (stream->sequence_sets[id]) free(stream->sequence_sets[id]->nal.data);
    free(stream->sequence_sets[id]);
  }
  free(stream->unit.nals.data), free(stream->unit.headers.data), free(stream->unit.sequence.data);
  free(stream);
}
