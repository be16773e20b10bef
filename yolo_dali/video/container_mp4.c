// Walks an MP4. Its frames have no headers of the container's, so each is checked for how its codec starts one.
#include "container.h"

typedef struct {
  int64_t body, end;  // Both are zero for a box that is not there.
} Box;

typedef struct {
  int64_t id, codec, default_size, samples_left, first_bytes;
  int length_bytes;  // Before each NAL unit, in H.264 and HEVC.
} Track;

static Box box_at(File* file, int64_t offset, int64_t limit) {
  const int64_t length = big(file, offset, 4);
  if (length == 1) return (Box){offset + 16, offset + big(file, offset + 8, 8)};
  return (Box){offset + 8, length ? offset + length : limit};
}

static Box child(File* file, Box parent, uint32_t name) {
  for (int64_t offset = parent.body; offset + 8 <= parent.end;) {
    const Box box = box_at(file, offset, parent.end);
    if (box.end < box.body || box.end > parent.end) break;
    if (big(file, offset + 4, 4) == name) return box;
    offset = box.end;
  }
  return (Box){0, 0};
}

#define FOR_EACH(box, file, parent, name) \
  for (Box box = child(file, parent, name); box.end; box = child(file, (Box){box.end, parent.end}, name))

static bool is_broken(File* file, Track* track, int64_t offset, int64_t size) {
  enum { START_CODE = 1, JPEG = 0xFFD8 };
  if (size < 8) return false;  // As a repeated picture may be.
  const int64_t three = big(file, offset, 3), first = three >> 16;
  const bool is_blank = !three && !big(file, offset + 3, 5);
  if (track->length_bytes)
    return is_blank || (three != START_CODE && big(file, offset, track->length_bytes) > size - track->length_bytes);
  if (track->codec == NAME("vp09")) return first >> 6 != 2;
  if (track->codec == NAME("av01")) return first & 0x81 || !first;
  if (track->codec >> 16 == NAME("apcn") >> 16) return big(file, offset + 4, 4) != NAME("icpf");
  // Many names stand for JPEG and the older MPEG codecs, so the first frame tells. Raw pixels may be anything.
  if (track->codec == NAME("raw ") || !track->codec) return false;
  if (track->first_bytes < 0) track->first_bytes = three;
  if (track->first_bytes == START_CODE) return is_blank || three > START_CODE;
  return track->first_bytes == (JPEG << 8 | 0xFF) && three >> 8 != JPEG;
}

// The tables of the first video track, which is the one that is read.
static Box open_track(File* file, Box movie, Track* track) {
  enum { VISUAL_ENTRY = 78 };
  FOR_EACH(trak, file, movie, NAME("trak")) {
    const Box media = child(file, trak, NAME("mdia")), header = child(file, trak, NAME("tkhd"));
    if (big(file, child(file, media, NAME("hdlr")).body + 8, 4) != NAME("vide")) continue;
    const Box tables = child(file, child(file, media, NAME("minf")), NAME("stbl"));
    const Box descriptions = child(file, tables, NAME("stsd")), entry = box_at(file, descriptions.body + 8, 0);
    if (!descriptions.end || entry.end > descriptions.end) break;
    const Box extras = {entry.body + VISUAL_ENTRY, entry.end}, defaults = child(file, movie, NAME("mvex"));
    const Box h264 = child(file, extras, NAME("avcC")), hevc = child(file, extras, NAME("hvcC"));
    if (h264.end || hevc.end) track->length_bytes = 1 + (big(file, h264.end ? h264.body + 4 : hevc.body + 21, 1) & 3);
    track->codec = big(file, descriptions.body + 12, 4);
    track->id = big(file, header.body + (big(file, header.body, 1) ? 20 : 12), 4);
    FOR_EACH(trex, file, defaults, NAME("trex")) {
      if (big(file, trex.body + 4, 4) == track->id) track->default_size = big(file, trex.body + 16, 4);
    }
    return tables;
  }
  return (Box){0, 0};
}

// `index` is a second window on the file, so that the tables and the frames do not displace each other.
static int64_t walk_movie(File* file, File* index, Box movie, Track* track) {
  const Box tables = open_track(file, movie, track), wide = child(file, tables, NAME("co64"));
  const Box sizes = child(file, tables, NAME("stsz")), runs = child(file, tables, NAME("stsc"));
  const Box chunks = wide.end ? wide : child(file, tables, NAME("stco"));
  if (!sizes.end || !runs.end || !chunks.end) return INTACT;
  const int width = wide.end ? 8 : 4;
  const int64_t fixed_size = big(file, sizes.body + 4, 4), count = big(file, sizes.body + 8, 4);
  File chunk_index = {.descriptor = file->descriptor}, run_index = {.descriptor = file->descriptor};
  int64_t sample = 0, run = runs.body + 8;
  for (int64_t chunk = 1, entry = chunks.body + 8; entry + width <= chunks.end; chunk++, entry += width) {
    while (run + 24 <= runs.end && big(&run_index, run + 12, 4) <= chunk) run += 12;
    int64_t offset = big(&chunk_index, entry, width);
    for (int64_t left = big(&run_index, run + 4, 4); left-- && sample < count && track->samples_left-- > 0; sample++) {
      const int64_t size = fixed_size ? fixed_size : big(index, sizes.body + 12 + 4 * sample, 4);
      if (offset + size > file->size) return CUT_OFF;
      if (is_broken(file, track, offset, size)) return offset;
      offset += size;
    }
  }
  return INTACT;
}

static int64_t walk_fragment(File* file, File* index, int64_t start, Box fragment, Track* track) {
  enum { BASE = 1, DESCRIPTION = 2, DEFAULT_DURATION = 8, DEFAULT_SIZE = 0x10, FROM_FRAGMENT = 0x20000 };
  enum { DATA_OFFSET = 1, FIRST_FLAGS = 4, DURATIONS = 0x100, SIZES = 0x200, SAMPLE_FIELDS = 0xF00 };
  const int64_t first_track = child(index, fragment, NAME("traf")).body;
  FOR_EACH(traf, index, fragment, NAME("traf")) {
    const int64_t header = child(index, traf, NAME("tfhd")).body, has = big(index, header, 4);
    // Otherwise its data follows another track's, whose end we do not know.
    const bool has_base = has & (BASE | FROM_FRAGMENT) || traf.body == first_track;
    if (!header || big(index, header + 4, 4) != track->id || !has_base) continue;
    const int64_t size_at =
        header + 8 + 8 * (has & BASE) + 4 * __builtin_popcountll(has & (DESCRIPTION | DEFAULT_DURATION));
    const int64_t default_size = has & DEFAULT_SIZE ? big(index, size_at, 4) : track->default_size;
    const int64_t base = has & BASE ? big(index, header + 8, 8) : start;
    int64_t offset = base;
    FOR_EACH(trun, index, traf, NAME("trun")) {
      const int64_t flags = big(index, trun.body, 4);
      if (flags & DATA_OFFSET) offset = base + (int32_t)big(index, trun.body + 8, 4);
      int64_t entry = trun.body + 8 + 4 * __builtin_popcountll(flags & (DATA_OFFSET | FIRST_FLAGS));
      for (int64_t left = big(index, trun.body + 4, 4); left-- && track->samples_left-- > 0;) {
        const int64_t size = flags & SIZES ? big(index, entry + (flags & DURATIONS ? 4 : 0), 4) : default_size;
        if (offset + size > file->size) return CUT_OFF;
        if (is_broken(file, track, offset, size)) return offset;
        offset += size, entry += 4 * __builtin_popcountll(flags & SAMPLE_FIELDS);
      }
    }
  }
  return INTACT;
}

int64_t walk_mp4(File* file) {
  File index = {.descriptor = file->descriptor};
  Track track = {.samples_left = file->size, .first_bytes = -1};  // A file's counts are not trusted to end a loop.
  bool has_movie = false, has_fragments = false;
  int64_t flaw = INTACT;
  for (int64_t offset = 0; offset + 8 <= file->size && flaw == INTACT;) {
    const int64_t name = big(file, offset + 4, 4);
    const Box box = box_at(file, offset, file->size);
    const bool is_needed = name == NAME("mdat") || name == NAME("moof") || name == NAME("moov");
    if (is_needed && box.end > file->size) return CUT_OFF;
    if (!is_printable(name) || box.end < box.body || box.end > file->size)  // A trailer, unless fragments follow.
      return has_fragments && find(file, offset, NAME("mfhd"), UINT32_MAX) < file->size ? offset : INTACT;
    if (name == NAME("moov")) {
      if (has_movie) break;  // A joined recording's offsets are from its own start.
      has_movie = true, has_fragments = child(file, box, NAME("mvex")).end;
      flaw = walk_movie(file, &index, box, &track);
    }
    if (name == NAME("moof")) flaw = walk_fragment(file, &index, offset, box, &track);
    offset = box.end;
  }
  return flaw;
}
