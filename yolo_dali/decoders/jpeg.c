// Reads a batch of JPEG files into one buffer for the card. That holds a verdict and a plan for each file that is
// taken, and then each one's EXIF, its scan without stuffing or markers, and its stretches.
#define _GNU_SOURCE
#include "jpeg.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/export.h"

enum { FIRST_RESTART = 0xD0, END_OF_IMAGE = 0xD9 };
enum { MAX_FILE_BYTES = 1 << 27, ALIGNMENT = 16, READ_AHEAD_BYTES = 16 };

// Both are mirrored in jpeg_decoder.py.
typedef struct {
  int refusal, layout, height, width, exif_at, exif_size;
} Report;

typedef struct {
  int64_t files, plans, plans_at, used_bytes, needed_bytes;
  int64_t walks, groups, blocks, samples, most_stretches, most_blocks;
} Batch;

static size_t aligned(size_t size) { return (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

// A file's content, or with a size below zero, its path.
typedef struct {
  const char* text;
  int64_t size;
  bool is_video;
} Input;

static JpegRefusal judge(const void* signature, int64_t file_bytes, size_t room, size_t* size) {
  if (file_bytes < 3 || memcmp(signature, "\xFF\xD8\xFF", 3)) return NOT_JPEG;
  if (file_bytes > MAX_FILE_BYTES) return TOO_LARGE;
  return (*size = (size_t)file_bytes) > room ? NO_ROOM : TAKEN;
}

static JpegRefusal read_open_file(int descriptor, uint8_t* file, size_t room, size_t* size) {
  struct stat status;
  uint8_t signature[3];
  if (fstat(descriptor, &status) || !S_ISREG(status.st_mode)) return UNREADABLE;
  if (pread(descriptor, signature, 3, 0) != 3) return NOT_JPEG;
  const JpegRefusal refusal = judge(signature, status.st_size, room, size);
  return refusal || read(descriptor, file, *size) == status.st_size ? refusal : UNREADABLE;
}

static JpegRefusal read_file(Input input, uint8_t* file, size_t room, size_t* size) {
  if (input.size >= 0) {
    const JpegRefusal refusal = judge(input.text, input.size, room, size);
    if (!refusal) memcpy(file, input.text, *size);
    return refusal;
  }
  const int descriptor = open(input.text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);  // A pipe would wait for a writer.
  if (descriptor < 0) return UNREADABLE;
  const JpegRefusal refusal = read_open_file(descriptor, file, room, size);
  close(descriptor);
  return refusal;
}

// Moves one restart interval's bytes down to `to`, without their stuffed zeros. Returns the marker after it, or -1.
static int unstuff(const uint8_t** from, const uint8_t* end, uint8_t** to) {
  for (;;) {
    const uint8_t* mark = memchr(*from, 0xFF, (size_t)(end - *from));
    if (!mark) return -1;
    memmove(*to, *from, (size_t)(mark - *from));
    *to += mark - *from;
    const uint8_t* code = mark + 1;
    while (code < end && *code == 0xFF) code++;  // Fill bytes
    if (code == end) return -1;
    *from = code + 1;
    if (*code || code > mark + 1) return *code;
    *(*to)++ = 0xFF;
  }
}

static JpegRefusal cut_scan(const uint8_t* from, const uint8_t* end, uint8_t* scan, const Headers* headers,
                            Stretch* stretches, int* count) {
  uint8_t* to = scan;
  stretches[*count = 0] = (Stretch){0, 0};
  for (int block = 0, restarts = 0; block < headers->blocks; restarts++) {
    const int first_byte = (int)(to - scan), marker = unstuff(&from, end, &to), size = (int)(to - scan) - first_byte;
    const int blocks =
        headers->blocks - block < headers->interval_blocks ? headers->blocks - block : headers->interval_blocks;
    block += blocks;
    if (marker < 0) return CUT_OFF;
    if (marker != (block == headers->blocks ? END_OF_IMAGE : FIRST_RESTART + restarts % 8)) return STRAY_MARKER;
    if (4 * size < blocks) return CUT_OFF;  // A block takes two bits or more.
    for (int at = 0; at < size; at += STRETCH_BYTES) stretches[++*count] = (Stretch){first_byte + at, block};
  }
  stretches[*count + 1] = (Stretch){(int)(to - scan), -1};
  return TAKEN;
}

// `size` becomes what the file takes, or where there is no room, what it needs.
static JpegRefusal stage(Input input, uint8_t* buffer, size_t at, size_t room, size_t* size, Plan* plan,
                         Headers* headers) {
  uint8_t* file = buffer + at;
  JpegRefusal refusal = read_file(input, file, room, size);
  if (refusal || (refusal = read_headers(file, *size, input.is_video, plan, headers))) return refusal;
  const uint8_t* end = file + *size;
  const size_t intervals = (size_t)divide_up(headers->blocks, headers->interval_blocks);
  if (intervals > *size) return CUT_OFF;
  const size_t spare_at = aligned(*size) + READ_AHEAD_BYTES, scan_at = aligned(headers->exif_size);
  *size = aligned(spare_at + sizeof(Stretch) * (*size / STRETCH_BYTES + intervals + 2));
  if (*size > room) return NO_ROOM;

  // The frame's and the scan's headers are longer than the alignment, so the scan only ever moves down.
  Stretch* stretches = (Stretch*)(file + spare_at);
  refusal = cut_scan(file + headers->scan_start, end, file + scan_at, headers, stretches, &plan->stretch_count);
  if (refusal) return refusal;
  const size_t scan_end = scan_at + (size_t)stretches[plan->stretch_count + 1].first_byte;
  const size_t stretches_at = aligned(scan_end) + READ_AHEAD_BYTES;
  const size_t stretch_bytes = sizeof(Stretch) * (size_t)(plan->stretch_count + 2);
  memmove(file + stretches_at, stretches, stretch_bytes);
  plan->scan_at = (int64_t)(at + scan_at), plan->stretches_at = (int64_t)(at + stretches_at + sizeof(Stretch));
  *size = aligned(stretches_at + stretch_bytes);
  return TAKEN;
}

static void add(Batch* batch, Plan* plan, int blocks) {
  plan->first_walk = batch->walks, plan->first_group = batch->groups;
  plan->first_block = batch->blocks, plan->first_sample = batch->samples;
  batch->plans++, batch->blocks += blocks;
  batch->walks += plan->stretch_count, batch->groups += divide_up(plan->stretch_count, GROUP_STRETCHES);
  for (int index = 0; index < plan->component_count; index++) {
    batch->samples += plan->components[index].height * plan->components[index].width;
  }
  if (plan->stretch_count > batch->most_stretches) batch->most_stretches = plan->stretch_count;
  if (blocks > batch->most_blocks) batch->most_blocks = blocks;
}

// `texts` and `sizes` make up the inputs. It reports on files until the buffer is full or they hold enough samples. If
// not even the first fits, `needed_bytes` is a capacity to try next.
EXPORT void jpeg_read(const char* const* texts, const int64_t* sizes, int count, bool is_video, uint8_t* buffer,
                      size_t capacity, int64_t enough_samples, Report* reports, Batch* batch) {
  const size_t plans_at = aligned(sizeof(int) * (size_t)count);
  size_t at = aligned(plans_at + sizeof(Plan) * (size_t)count);
  *batch = (Batch){.plans_at = (int64_t)plans_at, .needed_bytes = (int64_t)at};
  if (at > capacity) return;
  memset(buffer, 0, plans_at);
  while (batch->files < count && batch->samples < enough_samples) {
    const Input input = {texts[batch->files], sizes[batch->files], is_video};
    Plan* plan = (Plan*)(buffer + plans_at) + batch->plans;
    Headers headers;
    size_t size = 0;
    const JpegRefusal refusal = stage(input, buffer, at, capacity - at, &size, plan, &headers);
    batch->needed_bytes = (int64_t)(at + size);
    if (refusal == NO_ROOM) break;
    Report* report = &reports[batch->files++];
    *report = (Report){.refusal = (int)refusal};
    if (refusal) continue;
    const Component* luma = plan->components;
    *report = (Report){TAKEN, headers.layout, luma->height, luma->width, (int)at, (int)headers.exif_size};
    add(batch, plan, headers.blocks);
    batch->used_bytes = (int64_t)(at += size);
  }
}

// Gives each plan a place of its own for its planes, as an offset from the kernels' `samples`.
EXPORT void jpeg_place(uint8_t* buffer, const Batch* batch, const int64_t* offsets) {
  Plan* plans = (Plan*)(buffer + batch->plans_at);
  for (int index = 0; index < batch->plans; index++) plans[index].first_sample = offsets[index];
}

// What is known of a video, as of its latest frame. Mirrored in mjpeg.py.
typedef struct {
  int layout, height, width, has_had_own_codes;
} Video;

// Reads just a frame's headers. FFmpeg keeps a Huffman table until another replaces it, and we start each frame afresh.
EXPORT JpegRefusal jpeg_follow_video(Video* video, uint8_t* frame, int64_t frame_bytes) {
  Plan plan;
  Headers headers;
  size_t size;
  JpegRefusal refusal = judge(frame, frame_bytes, SIZE_MAX, &size);
  if (refusal || (refusal = read_headers(frame, size, true, &plan, &headers))) return refusal;
  if (headers.lacks_codes && video->has_had_own_codes) return NO_TABLES;
  video->layout = headers.layout, video->height = plan.components->height, video->width = plan.components->width;
  video->has_had_own_codes |= headers.has_own_codes;
  return TAKEN;
}
