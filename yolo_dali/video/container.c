// Finds where a video file's structure breaks, by stepping from each header to the next.
#define _GNU_SOURCE
#include "container.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/export.h"

enum { MIN_WINDOW = 256, NEAR = 4096 };

// Headers that lie close together are read in bulk. Large frames are stepped over, unread.
void move_window(File* file, int64_t offset) {
  const bool is_near = offset >= file->start && offset < file->start + file->length + NEAR;
  const int64_t length = is_near && file->length ? 4 * file->length : MIN_WINDOW;
  file->start = offset, file->length = length < MAX_WINDOW ? length : MAX_WINDOW;
  ssize_t got;
  do got = pread(file->descriptor, file->window, (size_t)file->length, offset);
  while (got < 0 && errno == EINTR);
  if (got < 0) got = 0;
  memset(file->window + got, 0, (size_t)(file->length - got));
}

int64_t past_filler(File* file, int64_t offset) {
  const uint8_t filler = *bytes_at(file, offset);
  if (filler && filler != 0xFF) return offset;
  uint8_t run[16];
  memset(run, filler, sizeof run);
  while (offset < file->size && !memcmp(bytes_at(file, offset), run, sizeof run)) offset += sizeof run;
  while (offset < file->size && *bytes_at(file, offset) == filler) offset++;
  return offset < file->size ? offset : file->size;
}

int64_t find(File* file, int64_t offset, uint32_t wanted, uint32_t mask) {
  for (; offset + 4 <= file->size; offset++) {
    const int64_t found = big(file, offset, 4);
    if ((found & mask) == wanted) return offset;
    if (found && found != UINT32_MAX) continue;
    const int64_t last_four = past_filler(file, offset) - 4;
    if (last_four > offset) offset = last_four;
  }
  return file->size;
}

// "00dc" or "00db", with any stream's number.
static const uint32_t AVI_FRAME_MASK = 0xF0F0FFFE;

static bool is_avi_frame(int64_t name) { return (name & AVI_FRAME_MASK) == NAME("00db"); }

// FFmpeg follows the index where there is one, so a hole in it loses frames too.
static int64_t walk_avi_index(File* file, int64_t offset, int64_t end, int64_t frames) {
  int64_t broken_at = INTACT;
  for (; offset + 16 <= end; offset += 16) {
    const int64_t name = big(file, offset, 4);
    frames -= is_avi_frame(name);
    if (!is_printable(name) && broken_at == INTACT) broken_at = offset;
  }
  return frames > 0 ? broken_at : INTACT;
}

// Players pass over stray bytes between chunks, so a break counts only if the header's frames are not all there.
static int64_t walk_avi(File* file) {
  const int64_t unknown_frames = 1 << 30;
  int64_t frames = 0, declared = 0, frames_before = 0, movie_end = 0, broken_at = INTACT;
  for (int64_t offset = 0; offset + 8 <= file->size;) {
    const int64_t name = big(file, offset, 4), length = little32(file, offset + 4), end = offset + 8 + length;
    const bool is_open = length == UINT32_MAX, is_past_movie = movie_end && offset >= movie_end;
    if (name == NAME("RIFF") || name == NAME("LIST")) {
      if (name == NAME("RIFF") && !is_open && end > file->size) return CUT_OFF;
      if (big(file, offset + 8, 4) == NAME("movi"))
        movie_end = is_open || length <= 4 ? 0 : end, frames_before = frames;
      offset += 12;
    } else if (is_printable(name) && end <= file->size) {
      if (name == NAME("strh") && big(file, offset + 8, 4) == NAME("vids")) declared += little32(file, offset + 40);
      if (name == NAME("idx1") && broken_at == INTACT) {
        const int64_t flaw = walk_avi_index(file, offset + 8, end, frames - frames_before);
        if (flaw != INTACT) return flaw;
      }
      frames += is_avi_frame(name) && !is_past_movie;
      offset = end + (length & 1);
    } else {
      if (is_avi_frame(name) && !movie_end) return CUT_OFF;
      // Some writers do not pad odd chunks.
      const bool is_unpadded =
          is_avi_frame(big(file, offset - 1, 4)) && offset + 7 + little32(file, offset + 3) <= file->size;
      const int64_t resumed = is_unpadded ? offset - 1 : find(file, offset + 1, NAME("00db"), AVI_FRAME_MASK);
      const bool is_inside = resumed < file->size ? resumed - offset > 8 : offset < movie_end;
      if (is_inside && broken_at == INTACT) broken_at = offset;
      offset = resumed;
    }
  }
  return !declared || declared >= unknown_frames || frames < declared ? broken_at : INTACT;
}

enum { EBML = 0x1A45DFA3, SEGMENT = 0x18538067, CLUSTER = 0x1F43B675 };

// What may stand in a file, a segment or a cluster.
static bool is_matroska_element(int64_t name) {
  static const uint32_t names[] = {0xA3,       0xA0,       0xE7,       0xEC,       0xBF,      0xA7,       0xAB,
                                   0xAF,       0x5854,     CLUSTER,    SEGMENT,    EBML,      0x114D9B74, 0x1549A966,
                                   0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367};
  for (unsigned index = 0; index < sizeof names / sizeof *names; index++)
    if (name == names[index]) return true;
  return false;
}

static int ebml_width(File* file, int64_t offset) { return __builtin_clz(*bytes_at(file, offset) | 1u) - 23; }

// A live muxer leaves the sizes of the segment and the clusters open.
static int64_t walk_matroska(File* file) {
  int64_t segment_end = 0, cluster_end = 0;
  for (int64_t offset = 0; offset < file->size;) {
    const int name_bytes = ebml_width(file, offset), length_bytes = ebml_width(file, offset + name_bytes);
    const int64_t name = big(file, offset, name_bytes), open = ((int64_t)1 << 7 * length_bytes) - 1;
    const int64_t length = big(file, offset + name_bytes, length_bytes) & open;
    const int64_t body = offset + name_bytes + length_bytes;
    const bool is_parent = name == SEGMENT || name == CLUSTER, is_inside = offset < cluster_end || offset < segment_end;
    const int64_t end = is_parent && length == open ? body : body + length;
    if (!is_matroska_element(name) || !big(file, offset + name_bytes, 1) ||
        (offset < cluster_end && end > cluster_end)) {
      if (is_inside) return offset;
      const int64_t resumed = past_filler(file, offset);
      if (resumed == offset || big(file, resumed, 4) != EBML)
        return find(file, resumed, CLUSTER, UINT32_MAX) < file->size ? offset : INTACT;
      offset = resumed;
      continue;
    }
    const bool is_trailer = segment_end && name != EBML && !is_parent;
    if (end > file->size) return is_inside ? offset : is_trailer ? INTACT : CUT_OFF;
    if (name == SEGMENT) segment_end = length == open ? 0 : end;
    if (name == CLUSTER) cluster_end = end;
    offset = is_parent ? body : end;
  }
  return INTACT;
}

// Each tag is followed by its length, though some writers get that wrong throughout.
static int64_t walk_flv(File* file) {
  enum { SOUND = 8, VIDEO = 9, SCRIPT = 18, SIGNATURE = 0x464C56 };
  bool has_lengths = false, is_closed = true;
  for (int64_t offset = 0; offset < file->size;) {
    const int64_t type = big(file, offset, 1) & 0x1F, length = 11 + big(file, offset + 1, 3);
    if (big(file, offset, 3) == SIGNATURE) {
      offset += big(file, offset + 5, 4) + 4;
    } else if ((type == SOUND || type == VIDEO || type == SCRIPT) && !big(file, offset + 8, 3)) {
      if (offset + length > file->size) return CUT_OFF;
      has_lengths |= is_closed = big(file, offset + length, 4) == length;
      offset += length + 4;
    } else {
      const int64_t resumed = past_filler(file, offset);
      if ((has_lengths && !is_closed) || (resumed < file->size && big(file, resumed, 3) != SIGNATURE)) return offset;
      offset = resumed;
    }
  }
  return INTACT;
}

// ASF's packets have one size, and nearly always start with the same bytes of error correction.
static int64_t walk_asf(File* file) {
  enum { FIRST_OBJECT = 30, DATA_HEADER = 50, CORRECTION = 0x820000, IS_BROADCAST = 1 };
  const int64_t file_properties = 0xA1DCAB8C, header_end = little32(file, 16), first = header_end + DATA_HEADER;
  int64_t object = FIRST_OBJECT;
  while (object < header_end && big(file, object, 4) != file_properties) {
    if (!little32(file, object + 16)) return INTACT;
    object += little32(file, object + 16);
  }
  if (object >= header_end || little32(file, object + 88) & IS_BROADCAST) return INTACT;
  if ((little32(file, object + 44) & INT32_MAX) * (1LL << 32) + little32(file, object + 40) > file->size)
    return CUT_OFF;
  const int64_t packet_bytes = little32(file, object + 96);
  if (!packet_bytes || big(file, first, 3) != CORRECTION) return INTACT;
  int64_t packets = little32(file, object + 56);
  for (int64_t offset = first; packets-- && offset < file->size; offset += packet_bytes)
    if (big(file, offset, 3) != CORRECTION) return offset;
  return INTACT;
}

// `format` is FFmpeg's name for the container.
EXPORT int64_t find_flaw(const char* path, const char* format) {
  static const struct {
    const char* format;
    int64_t (*walk)(File*);
  } walks[] = {{"mov", walk_mp4},
               {"avi", walk_avi},
               {"matroska", walk_matroska},
               {"flv", walk_flv},
               {"asf", walk_asf},
               {"mpeg", walk_program_stream},
               {"mpegts", walk_transport_stream}};
  File file;
  struct stat status;
  if ((file.descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0) return INTACT;
  file.size = fstat(file.descriptor, &status) ? 0 : status.st_size;
  file.start = file.length = 0;
  int64_t flaw = INTACT;
  for (unsigned index = 0; index < sizeof walks / sizeof *walks; index++)
    if (file.size && !strcmp(format, walks[index].format)) flaw = walks[index].walk(&file);
  close(file.descriptor);
  return flaw;
}
