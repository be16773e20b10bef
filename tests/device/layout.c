// Compiles only if driver.h agrees with NVIDIA's headers.
#include <ffnvcodec/dynlink_cuda.h>
#include <ffnvcodec/dynlink_nvcuvid.h>

#include "driver.h"

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours " is not " #theirs);
#define SIZE() SAME(sizeof(Ours), sizeof(Theirs))
#define FIELD(ours, theirs)                            \
  SAME(offsetof(Ours, ours), offsetof(Theirs, theirs)) \
  SAME(sizeof((Ours*)0)->ours, sizeof((Theirs*)0)->theirs)
#define COMPARE(OurType, TheirType, checks) \
  void compare_##OurType(void) {            \
    typedef OurType Ours;                   \
    typedef TheirType Theirs;               \
    checks                                  \
  }

// clang-format off
SAME(CODEC_H264, cudaVideoCodec_H264) SAME(CODEC_HEVC, cudaVideoCodec_HEVC)
SAME(CODEC_VP8, cudaVideoCodec_VP8) SAME(CODEC_VP9, cudaVideoCodec_VP9)
SAME(CHROMA_420, cudaVideoChromaFormat_420) SAME(PREFER_HARDWARE, cudaVideoCreate_PreferCUVID)
SAME(MEMORY_ON_DEVICE, CU_MEMORYTYPE_DEVICE) SAME(0, cudaVideoDeinterlaceMode_Weave)
SAME(OUTPUT_NV12, cudaVideoSurfaceFormat_NV12) SAME(OUTPUT_P016, cudaVideoSurfaceFormat_P016)
SAME(PACKET_ENDS_STREAM, CUVID_PKT_ENDOFSTREAM) SAME(PACKET_ENDS_PICTURE, CUVID_PKT_ENDOFPICTURE)
SAME(STATUS_IN_PROGRESS, cuvidDecodeStatus_InProgress) SAME(STATUS_SUCCESS, cuvidDecodeStatus_Success)
SAME(STATUS_ERROR, cuvidDecodeStatus_Error) SAME(STATUS_CONCEALED, cuvidDecodeStatus_Error_Concealed)

COMPARE(Capabilities, CUVIDDECODECAPS, SIZE()
  FIELD(codec, eCodecType) FIELD(chroma, eChromaFormat) FIELD(extra_bits, nBitDepthMinus8)
  FIELD(is_supported, bIsSupported) FIELD(engines, nNumNVDECs) FIELD(max_width, nMaxWidth) FIELD(max_height, nMaxHeight)
  FIELD(min_width, nMinWidth) FIELD(min_height, nMinHeight))
COMPARE(SequenceInfo, CUVIDEOFORMAT,
  FIELD(codec, codec) FIELD(is_progressive, progressive_sequence) FIELD(extra_luma_bits, bit_depth_luma_minus8)
  FIELD(extra_chroma_bits, bit_depth_chroma_minus8) FIELD(min_surfaces, min_num_decode_surfaces)
  FIELD(coded_width, coded_width) FIELD(coded_height, coded_height) FIELD(chroma, chroma_format)
  FIELD(left, display_area.left) FIELD(top, display_area.top)
  FIELD(right, display_area.right) FIELD(bottom, display_area.bottom))
COMPARE(PictureInfo, CUVIDPICPARAMS, FIELD(surface, CurrPicIdx))
COMPARE(DisplayInfo, CUVIDPARSERDISPINFO, FIELD(surface, picture_index))
COMPARE(ParserSettings, CUVIDPARSERPARAMS, SIZE()
  FIELD(codec, CodecType) FIELD(surfaces, ulMaxNumDecodeSurfaces) FIELD(error_threshold, ulErrorThreshold)
  FIELD(display_delay, ulMaxDisplayDelay) FIELD(user, pUserData) FIELD(on_sequence, pfnSequenceCallback)
  FIELD(on_decode, pfnDecodePicture) FIELD(on_display, pfnDisplayPicture))
COMPARE(SessionSettings, CUVIDDECODECREATEINFO, SIZE()
  FIELD(coded_width, ulWidth) FIELD(coded_height, ulHeight) FIELD(surfaces, ulNumDecodeSurfaces)
  FIELD(codec, CodecType) FIELD(chroma, ChromaFormat) FIELD(flags, ulCreationFlags) FIELD(extra_bits, bitDepthMinus8)
  FIELD(left, display_area.left) FIELD(top, display_area.top)
  FIELD(right, display_area.right) FIELD(bottom, display_area.bottom)
  FIELD(output_format, OutputFormat) FIELD(deinterlacing, DeinterlaceMode) FIELD(output_width, ulTargetWidth)
  FIELD(output_height, ulTargetHeight) FIELD(output_surfaces, ulNumOutputSurfaces))
COMPARE(Packet, CUVIDSOURCEDATAPACKET, SIZE() FIELD(flags, flags) FIELD(size, payload_size) FIELD(data, payload))
COMPARE(MapSettings, CUVIDPROCPARAMS, SIZE() FIELD(is_progressive, progressive_frame) FIELD(stream, output_stream))
COMPARE(Report, CUVIDGETDECODESTATUS, SIZE() FIELD(status, decodeStatus))
COMPARE(RowCopy, CUDA_MEMCPY2D, SIZE()
  FIELD(from.memory, srcMemoryType) FIELD(from.address, srcDevice) FIELD(from.pitch, srcPitch)
  FIELD(to.memory, dstMemoryType) FIELD(to.address, dstDevice) FIELD(to.pitch, dstPitch)
  FIELD(width, WidthInBytes) FIELD(height, Height))
