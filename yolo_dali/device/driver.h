// The part of the driver's interface that the core calls. The reserved fields and those that it leaves at zero have
// no names. tests/device/layout.c holds these declarations to NVIDIA's headers.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { CODEC_H264 = 4, CODEC_HEVC = 8, CODEC_VP8 = 9, CODEC_VP9 = 10 };
enum { CHROMA_420 = 1, PREFER_HARDWARE = 4, MEMORY_ON_DEVICE = 2 };
enum { OUTPUT_NV12, OUTPUT_P016 };
enum { PACKET_ENDS_STREAM = 1, PACKET_ENDS_PICTURE = 8 };
enum { STATUS_IN_PROGRESS = 1, STATUS_SUCCESS = 2, STATUS_ERROR = 8, STATUS_CONCEALED = 9 };

typedef struct {
  int codec, chroma;
  unsigned extra_bits, _1[3];
  uint8_t is_supported, engines;
  uint16_t output_formats;
  unsigned max_width, max_height, max_macroblocks;
  uint16_t min_width, min_height;
  unsigned _2[11];
} Capabilities;

// The driver owns these three, so they end with the last field that is read.
typedef struct {
  int codec;
  unsigned frame_rate[2];
  uint8_t is_progressive, extra_luma_bits, extra_chroma_bits, min_surfaces;
  unsigned coded_width, coded_height;
  int left, top, right, bottom, chroma;
} SequenceInfo;

typedef struct {
  int width_in_blocks, height_in_blocks, surface;
} PictureInfo;

typedef struct {
  int surface;
} DisplayInfo;

typedef struct {
  int codec;
  unsigned surfaces, clock_rate, error_threshold, display_delay, _1[5];
  void* user;
  int (*on_sequence)(void* user, SequenceInfo*);
  int (*on_decode)(void* user, PictureInfo*);
  int (*on_display)(void* user, DisplayInfo*);
  void* _2[8];
} ParserSettings;

typedef struct {
  unsigned long coded_width, coded_height, surfaces;
  int codec, chroma;
  unsigned long flags, extra_bits, _1[4];
  short left, top, right, bottom;
  int output_format, deinterlacing;
  unsigned long output_width, output_height, output_surfaces, _2[7];
} SessionSettings;

typedef struct {
  unsigned long flags, size;
  const uint8_t* data;
  long long timestamp;
} Packet;

typedef struct {
  int is_progressive;
  unsigned _1[13];
  void* stream;
  unsigned _2[50];
} MapSettings;

typedef struct {
  int status;
  unsigned _1[31];
  void* _2[8];
} Report;

typedef struct {
  size_t x, y;
  int memory;
  void* host;
  uint64_t address;
  void* array;
  size_t pitch;
} Rectangle;

typedef struct {
  Rectangle from, to;
  size_t width, height;
} RowCopy;

// Python finds these in the driver's libraries at run time. Mirrored in driver.py.
typedef struct {
  int (*cuMemcpy2DAsync_v2)(const RowCopy*, void* stream);
  int (*cuEventRecord)(void* event, void* stream);
  int (*cuEventSynchronize)(void* event);
  int (*cuvidGetDecoderCaps)(Capabilities*);
  int (*cuvidCreateVideoParser)(void** parser, ParserSettings*);
  int (*cuvidParseVideoData)(void* parser, Packet*);
  int (*cuvidDestroyVideoParser)(void* parser);
  int (*cuvidCreateDecoder)(void** session, SessionSettings*);
  int (*cuvidDestroyDecoder)(void* session);
  int (*cuvidDecodePicture)(void* session, PictureInfo*);
  int (*cuvidGetDecodeStatus)(void* session, int surface, Report*);
  int (*cuvidMapVideoFrame64)(void* session, int surface, uint64_t* address, unsigned* pitch, MapSettings*);
  int (*cuvidUnmapVideoFrame64)(void* session, uint64_t address);
} Driver;
