// The messages beside a picture on which FFmpeg acts after it has decoded that picture, and NVDEC does not.
#include <stdio.h>
#include <string.h>

#include "stream.h"

enum { TIMING = 1, REGISTERED = 4, UNREGISTERED, RECOVERY_POINT, GRAIN = 19, ORIENTATION = 47, TRANSFER = 147 };
enum { MASTERING_DISPLAY = 137 };
enum { UUID_BYTES = 16 };

static const uint8_t AOM_GRAIN[] = {0xB5, 0x58, 0x90, 0, 1}, LCEVC[] = {0xB4, 0, 0x50, 0};  // ITU-T T.35 codes
static const uint8_t HDR10_PLUS[] = {0xB5, 0, 0x3C, 0, 1, 4};

static uint32_t summed(Bits* bits) {
  uint32_t sum = 0, byte;
  do sum += byte = field(bits, 8);
  while (byte == 255);
  return sum;
}

// An x264 that writes "0000" counts as build 67.
static int x264_build(const uint8_t* text) {
  char digits[5] = "";
  int build = 0;
  sscanf((const char*)text, "x264 - core %4[0-9]", digits), sscanf(digits, "%d", &build);
  return strcmp(digits, "0000") ? build : 67;
}

// `head` is the start of the message, padded with zeros.
static Refusal read_message(Stream* stream, uint32_t type, const uint8_t* head) {
  const bool cancels = head[0] >> 7;
  if (type == TIMING) memcpy(stream->timing, head, MESSAGE_HEAD_BYTES), stream->has_timing = true;
  if (type == RECOVERY_POINT) stream->h264.is_recovery_point = true;
  if ((type == GRAIN && !cancels) || (type == REGISTERED && !memcmp(head, AOM_GRAIN, sizeof AOM_GRAIN))) {
    if (!stream->is_for_ffmpeg) return FILM_GRAIN;
    stream->has_grain = stream->has_had_grain = true;
  }
  if (type == REGISTERED && !memcmp(head, LCEVC, sizeof LCEVC)) return ENHANCED;
  if (type == REGISTERED && !memcmp(head, HDR10_PLUS, sizeof HDR10_PLUS)) stream->hdr.is_dynamic = true;
  if (type == MASTERING_DISPLAY) memcpy(stream->hdr.display, head, MASTERING_BYTES), stream->hdr.is_display_new = true;
  if (type == UNREGISTERED && x264_build(head + UUID_BYTES)) stream->x264_build = x264_build(head + UUID_BYTES);
  if (type == ORIENTATION && !cancels && (head[0] || head[1] || head[2] >> 5)) return TURNED;
  if (type == TRANSFER) {
    if (stream->resets && head[0] != stream->transfer) return RETAGGED;  // Only the first picture's tags are looked at.
    stream->transfer = head[0];
  }
  return ACCEPTED;
}

// The colour table is made for the first picture. FFmpeg forgets a mastering display when a sequence starts without
// one.
Refusal follow_hdr(Stream* stream, bool is_first, bool starts_sequence) {
  if (starts_sequence) {
    if (!stream->hdr.is_display_new) memset(stream->hdr.display, 0, MASTERING_BYTES);
    stream->hdr.is_display_new = false;
  }
  if (is_first) memcpy(stream->hdr.first_display, stream->hdr.display, MASTERING_BYTES);
  if (stream->hdr.is_dynamic) return HDR_PLUS;
  return memcmp(stream->hdr.display, stream->hdr.first_display, MASTERING_BYTES) ? REMASTERED : ACCEPTED;
}

Refusal read_messages(Stream* stream, Bits* bits) {
  Refusal refusal = ACCEPTED;
  while (!refusal && bits->end - bits->at > 1 && !bits->failed) {
    uint8_t head[MESSAGE_HEAD_BYTES + 1] = {0};
    const uint32_t type = summed(bits), size = summed(bits);
    for (uint32_t at = 0; at < size && !bits->failed; at++) {
      const uint8_t byte = (uint8_t)field(bits, 8);
      if (at < MESSAGE_HEAD_BYTES) head[at] = byte;
    }
    if (!bits->failed) refusal = read_message(stream, type, head);
  }
  return refusal;
}
