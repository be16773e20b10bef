// Walks MPEG's transport and program streams. They declare no sizes, and may be joined end to end.
#include <string.h>

#include "container.h"

enum { VIDEO_CODES = 0x1E };  // The start codes 0x1E0 to 0x1EF.
enum { SYNC = 0x47, PACKET = 188, STAMPED_PACKET = 192, CORRECTED_PACKET = 204, IDS = 8192, LAST_TABLE_ID = 0x1F };

// A preallocated tail starts between two packets. Zeros that start inside one have replaced something.
static bool ends_in_zeros(File* file, int64_t end) { return !big(file, end - 14, 7) && !big(file, end - 7, 7); }

static bool is_in_step(File* file, int64_t offset, int stride) {
  for (int count = 0; count < 5 && (!count || offset < file->size); count++, offset += stride)
    if (*bytes_at(file, offset) != SYNC) return false;
  return true;
}

// The first packet, and how far apart they are. A recording may start in the middle of one.
static int64_t first_packet(File* file, int* stride) {
  static const int strides[] = {PACKET, STAMPED_PACKET, CORRECTED_PACKET};
  for (int64_t offset = 0; (offset = find(file, offset, SYNC << 24, 0xFFu << 24)) < file->size; offset++)
    for (int index = 0; index < 3; index++)
      if (is_in_step(file, offset, *stride = strides[index])) return offset;
  return file->size;
}

// Counters jump where recordings are joined, so a jump shows a loss only in mid-frame, or after filler.
int64_t walk_transport_stream(File* file) {
  int8_t counters[IDS];
  bool is_video[IDS] = {0};
  memset(counters, -1, sizeof counters);
  int stride = PACKET;
  int64_t filler_at = INTACT;
  bool was_video = false;
  for (int64_t offset = first_packet(file, &stride); offset < file->size; offset += stride) {
    if (*bytes_at(file, offset) != SYNC) {
      const int64_t resumed = past_filler(file, filler_at = offset), stamp = stride == STAMPED_PACKET ? 4 : 0;
      if (resumed == file->size) return was_video && ends_in_zeros(file, offset - stride + PACKET) ? offset : INTACT;
      for (offset = resumed; !is_in_step(file, offset, stride); offset++)
        if (offset == resumed + stamp) return filler_at;
    }
    if (offset + PACKET > file->size) return CUT_OFF;
    const uint8_t* header = bytes_at(file, offset);
    const int id = (header[1] << 8 | header[2]) & (IDS - 1), counter = header[3] & 15;
    const bool has_error = header[1] & 0x80, starts_unit = header[1] & 0x40, has_payload = header[3] & 0x10;
    const int adaptation = header[3] & 0x20 ? 1 + header[4] : 0;
    const bool may_jump = counters[id] < 0 || (adaptation > 1 && header[5] & 0x80);
    was_video = is_video[id];
    if (!has_payload) {
      if (may_jump) counters[id] = -1;
      continue;
    }
    const bool jumps = !may_jump && ((counter - counters[id]) & 15) > 1;  // A packet may come twice.
    if (is_video[id] && (has_error || (jumps && !starts_unit))) return filler_at == INTACT ? offset : filler_at;
    if (filler_at != INTACT) {
      const bool starts_recording = id <= LAST_TABLE_ID && !counter;
      if (jumps && !starts_recording && id != IDS - 1) return filler_at;
      if (is_video[id] || starts_recording) filler_at = INTACT;
    }
    if (starts_unit) is_video[id] = big(file, offset + 4 + adaptation, 4) >> 4 == VIDEO_CODES;
    counters[id] = (int8_t)counter;
  }
  return INTACT;
}

enum { END = 0x1B9, PACK = 0x1BA, LAST_CODE = 0x1FF, MAX_SLACK = 64, VCD_SECTOR = 2324, VCD_SOUND_PADDING = 20 };

int64_t walk_program_stream(File* file) {
  const bool has_sector_headers = big(file, 0, 4) == NAME("RIFF");  // A Video CD's raw track.
  int64_t clock = 0;
  bool has_ended = false, was_video = false;
  for (int64_t offset = find(file, 0, PACK, UINT32_MAX); offset < file->size;) {
    const int64_t code = big(file, offset, 4);
    if (code >= END && code <= LAST_CODE) {
      was_video = code >> 4 == VIDEO_CODES;
      if (code == PACK) clock = big(file, offset + 4, 5);
      const int64_t pack_bytes = clock >> 38 ? 14 + (big(file, offset + 13, 1) & 7) : 12;
      offset += (has_ended = code == END) ? 4 : code == PACK ? pack_bytes : 6 + big(file, offset + 4, 2);
      if (offset > file->size) return CUT_OFF;
      continue;
    }
    int64_t resumed = offset;
    do resumed = find(file, resumed + 1, 0x180, 0xFFFFFF80);
    while (resumed < file->size && big(file, resumed, 4) < END);
    const int64_t gap = resumed - offset;
    const bool starts_recording = big(file, resumed, 4) == PACK && big(file, resumed + 4, 5) < clock;
    const bool is_whole_sectors = gap % VCD_SECTOR == 0 || gap % VCD_SECTOR == VCD_SOUND_PADDING;
    const bool is_padding =
        past_filler(file, offset) >= resumed && (resumed == file->size || starts_recording || is_whole_sectors);
    const bool is_broken = !is_padding || (was_video && ends_in_zeros(file, offset));
    if (gap > MAX_SLACK && is_broken && !has_ended && !has_sector_headers) return offset;
    offset = resumed;
  }
  return INTACT;
}
