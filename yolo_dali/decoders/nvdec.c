// Feeds NVDEC a run of packets, checks each picture's status, and copies the wanted frames out.
//
// It calls the driver directly because wrappers keep the status to themselves, and a damaged picture would pass as
// exact. The calling thread must have the card's context current.
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "device/driver.h"
#include "runtime/export.h"

enum { MAX_SURFACES = 64, POLL_MICROSECONDS = 200, MAX_POLLS = 50000, MAX_CAPTURE_SECONDS = 60 };

// Mirrored in packet.py and nvdec.py. A packet's tag is one of these, or its frame's place among the wanted.
enum { UNWANTED = -1, IN_ANY_PLACE = -2 };
typedef enum {
  NONE,
  CALL_FAILED,
  IS_INTERLACED,
  OTHER_FORMAT,
  OTHER_SIZE,
  NEEDS_SESSION,
  DAMAGED,
  UNSURE,
  MISORDERED
} Failure;

typedef struct {
  // Python reads these.
  Failure failure;
  int error;
  const char* failed_call;

  const Driver* driver;
  void *stream, *event, *parser, *session;
  SessionSettings settings;  // The session's. It is costly, so it outlives the parser.

  int extra_bits, height, width, delay;
  bool reports_status, has_decoded;
  int64_t fed_tag, next_place;
  int64_t tags[MAX_SURFACES];  // The parser sorts the timestamps that it is given, so frames go by their surface.
  int unchecked[MAX_SURFACES], unchecked_count;

  uint64_t output;
  int room, written;
} Decoder;

static bool fail(Decoder* decoder, Failure failure) {
  if (!decoder->failure) decoder->failure = failure;
  return false;
}

static bool succeeded(Decoder* decoder, const char* call, int error) {
  if (error && !decoder->failure) decoder->failed_call = call, decoder->error = error;
  return !error || fail(decoder, CALL_FAILED);
}

#define CALL(name, ...) succeeded(decoder, #name, decoder->driver->name(__VA_ARGS__))

static bool wait_for_copies(Decoder* decoder) {
  return CALL(cuEventRecord, decoder->event, decoder->stream) && CALL(cuEventSynchronize, decoder->event);
}

static bool is_clean(Decoder* decoder, int surface) {
  for (int poll = 0; poll < MAX_POLLS; poll++) {
    Report report = {0};
    if (!CALL(cuvidGetDecodeStatus, decoder->session, surface, &report)) return false;
    if (report.status == STATUS_SUCCESS) return true;
    if (report.status == STATUS_ERROR || report.status == STATUS_CONCEALED) return fail(decoder, DAMAGED);
    if (report.status != STATUS_IN_PROGRESS) break;
    usleep(POLL_MICROSECONDS);
  }
  return fail(decoder, UNSURE);
}

// Checks this picture and all that were decoded before it, since it may be predicted from any.
static bool check_through(Decoder* decoder, int surface) {
  int count = decoder->unchecked_count;
  while (count && decoder->unchecked[count - 1] != surface) count--;
  for (int index = 0; index < count; index++) {
    if (!is_clean(decoder, decoder->unchecked[index])) return false;
  }
  decoder->unchecked_count -= count;
  memmove(decoder->unchecked, decoder->unchecked + count, sizeof(int) * (size_t)decoder->unchecked_count);
  return true;
}

// Creating or destroying a session waits for the whole card. While a CUDA graph is captured, that ruins both.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t counted = PTHREAD_COND_INITIALIZER;
static int captures, changes;

static void count(int* counter, int step) {
  pthread_mutex_lock(&lock);
  *counter += step;
  pthread_cond_broadcast(&counted);
  pthread_mutex_unlock(&lock);
}

EXPORT void hold_sessions(void) {
  pthread_mutex_lock(&lock);
  for (captures++; changes;) pthread_cond_wait(&counted, &lock);
  pthread_mutex_unlock(&lock);
}

EXPORT void let_sessions_go(void) { count(&captures, -1); }

// A capture that waits for our frames would never end.
static void begin_change(void) {
  const struct timespec deadline = {.tv_sec = time(NULL) + MAX_CAPTURE_SECONDS};
  pthread_mutex_lock(&lock);
  while (captures && !pthread_cond_timedwait(&counted, &lock, &deadline)) continue;
  changes++;
  pthread_mutex_unlock(&lock);
}

static bool start_session(Decoder* decoder) {
  begin_change();
  if (!CALL(cuvidCreateDecoder, &decoder->session, &decoder->settings)) decoder->session = NULL;
  count(&changes, -1);
  return decoder->session;
}

static void drop_session(Decoder* decoder) {
  if (!decoder->session) return;
  begin_change();
  CALL(cuvidDestroyDecoder, decoder->session);
  count(&changes, -1);
  decoder->session = NULL;
}

static int on_sequence(void* user, SequenceInfo* info) {
  Decoder* decoder = user;
  if (!info->is_progressive) return fail(decoder, IS_INTERLACED);
  const int extra_bits = decoder->extra_bits;
  if (info->chroma != CHROMA_420 || info->extra_luma_bits != extra_bits || info->extra_chroma_bits != extra_bits)
    return fail(decoder, OTHER_FORMAT);
  if (info->left || info->top || info->right != decoder->width || info->bottom != decoder->height)
    return fail(decoder, OTHER_SIZE);
  const SessionSettings needed = {
      .coded_width = info->coded_width,
      .coded_height = info->coded_height,
      .surfaces = (unsigned long)(info->min_surfaces + decoder->delay),
      .codec = info->codec,
      .chroma = info->chroma,
      .flags = PREFER_HARDWARE,
      .extra_bits = (unsigned long)extra_bits,
      .output_format = extra_bits ? OUTPUT_P016 : OUTPUT_NV12,
      .right = (short)decoder->width,
      .bottom = (short)decoder->height,
      .output_width = (unsigned long)decoder->width,
      .output_height = (unsigned long)decoder->height,
      .output_surfaces = 1,
  };
  const SessionSettings* held = &decoder->settings;
  const bool fits = decoder->session && held->codec == needed.codec && held->surfaces >= needed.surfaces &&
                    held->coded_width == needed.coded_width && held->coded_height == needed.coded_height &&
                    held->right == needed.right && held->bottom == needed.bottom &&
                    held->extra_bits == needed.extra_bits;
  if (!fits) {
    // Pictures that are still to be shown would go with the session.
    if (decoder->has_decoded && decoder->reports_status) return fail(decoder, NEEDS_SESSION);
    wait_for_copies(decoder), drop_session(decoder);
    decoder->settings = needed;
    if (!start_session(decoder)) return 0;
  }
  return (int)held->surfaces;
}

static int on_decode(void* user, PictureInfo* info) {
  Decoder* decoder = user;
  if (decoder->failure || !decoder->session || (unsigned)info->surface >= MAX_SURFACES) return fail(decoder, UNSURE);
  // Reusing a surface would overwrite its status.
  if (!check_through(decoder, info->surface) || !CALL(cuvidDecodePicture, decoder->session, info)) return false;
  decoder->has_decoded = true, decoder->tags[info->surface] = decoder->fed_tag;
  if (decoder->reports_status) decoder->unchecked[decoder->unchecked_count++] = info->surface;
  return true;
}

static bool copy_out(Decoder* decoder, int surface) {
  const size_t width = (size_t)decoder->width * (decoder->extra_bits ? 2 : 1), rows = (size_t)decoder->height * 3 / 2;
  MapSettings map = {.is_progressive = 1, .stream = decoder->stream};
  RowCopy copy = {.from.memory = MEMORY_ON_DEVICE, .width = width, .height = rows};
  unsigned pitch = 0;
  if (!CALL(cuvidMapVideoFrame64, decoder->session, surface, &copy.from.address, &pitch, &map)) return false;
  copy.from.pitch = pitch;
  copy.to = (Rectangle){.memory = MEMORY_ON_DEVICE, .pitch = width};
  copy.to.address = decoder->output + (uint64_t)decoder->written++ * width * rows;
  const bool is_queued = check_through(decoder, surface) && CALL(cuMemcpy2DAsync_v2, &copy, decoder->stream);
  return CALL(cuvidUnmapVideoFrame64, decoder->session, copy.from.address) && is_queued;
}

static int on_display(void* user, DisplayInfo* info) {
  Decoder* decoder = user;
  if (!info) return true;
  if (decoder->failure || (unsigned)info->surface >= MAX_SURFACES) return fail(decoder, UNSURE);
  // VP8 and VP9 show a frame at once, and it may be an older one.
  const int64_t tag = decoder->reports_status ? decoder->tags[info->surface] : decoder->fed_tag;
  if (tag == UNWANTED) return true;
  if (decoder->written == decoder->room || (tag != IN_ANY_PLACE && tag != decoder->next_place++))
    return fail(decoder, MISORDERED);
  return copy_out(decoder, info->surface);
}

// Fills in the number of engines, then the least and the greatest height and width. All are 0 for a codec that the
// card lacks. Returns the driver's error.
EXPORT int decoder_limits(const Driver* driver, int codec, unsigned extra_bits, int limits[5]) {
  Capabilities can = {.codec = codec, .chroma = CHROMA_420, .extra_bits = extra_bits};
  const int error = driver->cuvidGetDecoderCaps(&can);
  const int found[] = {can.engines ? can.engines : 1, can.min_height, can.min_width, (int)can.max_height,
                       (int)can.max_width};
  for (int index = 0; index < 5; index++) limits[index] = can.is_supported ? found[index] : 0;
  return error;
}

// The stream and the event stay the caller's.
EXPORT Decoder* decoder_open(const Driver* driver, void* stream, void* event) {
  Decoder* decoder = calloc(1, sizeof *decoder);
  if (decoder) decoder->driver = driver, decoder->stream = stream, decoder->event = event;
  return decoder;
}

static void drop_parser(Decoder* decoder) {
  if (decoder->parser) CALL(cuvidDestroyVideoParser, decoder->parser);
  decoder->parser = NULL;
}

// Starts afresh, for packets that begin at a key frame. `delay` pictures are decoded ahead of the one that is shown.
EXPORT Failure decoder_begin(Decoder* decoder, int codec, int extra_bits, int height, int width, int delay,
                             int64_t first_place) {
  drop_parser(decoder);
  decoder->failure = NONE, decoder->has_decoded = false, decoder->unchecked_count = 0;
  decoder->reports_status = codec == CODEC_H264 || codec == CODEC_HEVC;
  decoder->extra_bits = extra_bits, decoder->height = height, decoder->width = width, decoder->next_place = first_place;
  decoder->delay = decoder->reports_status ? delay : 0;
  ParserSettings settings = {
      .codec = codec,
      .surfaces = 1,
      .error_threshold = 100,  // Passes damaged pictures on, so that their status tells of them.
      .display_delay = (unsigned)decoder->delay,
      .user = decoder,
      .on_sequence = on_sequence,
      .on_decode = on_decode,
      .on_display = on_display,
  };
  if (!CALL(cuvidCreateVideoParser, &decoder->parser, &settings)) decoder->parser = NULL;
  return decoder->failure;
}

// Writes the frames that become ready, as NV12 or P010 back to back, and returns how many. They are complete by then.
// If the decoder's `failure` is set, none of them may be used. `is_last` also brings out the frames that were held
// back.
EXPORT int decoder_feed(Decoder* decoder, const uint8_t* const* packets, const int64_t* sizes, const int64_t* tags,
                        int count, bool is_last, uint64_t output, int room) {
  decoder->output = output, decoder->room = room, decoder->written = 0;
  for (int index = 0; index < count && !decoder->failure; index++) {
    Packet packet = {.flags = PACKET_ENDS_PICTURE, .size = (unsigned long)sizes[index], .data = packets[index]};
    decoder->fed_tag = tags[index];
    CALL(cuvidParseVideoData, decoder->parser, &packet);
  }
  if (is_last && !decoder->failure &&
      CALL(cuvidParseVideoData, decoder->parser, &(Packet){.flags = PACKET_ENDS_STREAM})) {
    if (decoder->unchecked_count) check_through(decoder, decoder->unchecked[decoder->unchecked_count - 1]);
  }
  if (decoder->written) wait_for_copies(decoder);
  return decoder->written;
}

EXPORT void decoder_close(Decoder* decoder) {
  drop_parser(decoder), drop_session(decoder);
  free(decoder);
}
