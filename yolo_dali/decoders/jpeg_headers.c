// A JPEG's headers, up to its first scan. Numbers in comments are clauses of ITU-T T.81.
#include <string.h>

#include "jpeg.h"
#include "jpeg_codes.h"

enum { BASELINE = 0xC0, EXTENDED, PROGRESSIVE_FRAME, HUFFMAN_TABLES = 0xC4, LAST_FRAME = 0xCF };
enum { SCAN = 0xDA, QUANTISERS, RESTART_INTERVAL = 0xDD, APP0 = 0xE0, APP1, ADOBE = 0xEE, APP15, COMMENT = 0xFE };
enum { MAX_SIDE = 65500, MAX_MCU_BLOCKS = 10, MAX_PIXELS = 1 << 28, TABLE_SLOTS = 4 };

// Copies, since the file's own bytes are overwritten as it is read.
typedef struct {
  uint8_t frame[6 + 3 * 3];
  bool has_frame, is_marked_rgb, has_codes[2][TABLE_SLOTS], has_quantisers[TABLE_SLOTS];
  int interval_mcus;
  Codes codes[2][TABLE_SLOTS];
  uint16_t quantisers[TABLE_SLOTS][64];
} Tables;

static int word_at(const uint8_t* data) { return data[0] << 8 | data[1]; }

// B.2.2
static JpegRefusal read_frame(Tables* tables, const uint8_t* data, int size) {
  if (tables->has_frame || size < 9 || size != 6 + 3 * data[5]) return BROKEN_HEADER;
  if (data[0] != 8) return RARE_CODING;
  if (data[5] != 1 && data[5] != 3) return RARE_COLOURS;
  memcpy(tables->frame, data, (size_t)size);
  tables->has_frame = true;
  return TAKEN;
}

// B.2.4.1
static JpegRefusal read_quantisers(Tables* tables, const uint8_t* data, int size) {
  while (size) {
    const int slot = data[0] & 15, is_wide = data[0] >> 4, used = 1 + 64 * (1 + is_wide);
    if (slot >= TABLE_SLOTS || is_wide > 1 || used > size) return BROKEN_HEADER;
    for (int index = 0; index < 64; index++) {
      tables->quantisers[slot][index] = (uint16_t)(is_wide ? word_at(data + 1 + 2 * index) : data[1 + index]);
    }
    tables->has_quantisers[slot] = true;
    data += used, size -= used;
  }
  return TAKEN;
}

// B.2.4.2
static JpegRefusal read_codes(Tables* tables, const uint8_t* data, int size) {
  while (size) {
    const int slot = data[0] & 15, is_ac = data[0] >> 4;
    if (slot >= TABLE_SLOTS || is_ac > 1 || size < 17) return BROKEN_HEADER;
    int symbols = 0;
    for (int length = 1; length <= 16; length++) symbols += data[length];
    if (symbols > 256 || 17 + symbols > size) return BROKEN_HEADER;
    tables->codes[is_ac][slot] = (Codes){0};
    memcpy(&tables->codes[is_ac][slot], data + 1, (size_t)(16 + symbols));
    tables->has_codes[is_ac][slot] = true;
    data += 17 + symbols, size -= 17 + symbols;
  }
  return TAKEN;
}

// Annex C. No code may be all ones.
static bool build_huffman(const Codes* codes, int max_symbol, Huffman* table) {
  memset(table, 0, sizeof *table);
  for (int length = 1, code = 0, index = 0; length <= 16; length++, code *= 2) {
    const int end = code + codes->counts[length - 1];
    if (end >= 1 << length) return false;
    table->offsets[length] = index - code, table->ends[length] = end << (16 - length);
    for (; code < end; code++, index++) {
      const int symbol = table->symbols[index] = codes->symbols[index];
      if (symbol > max_symbol) return false;
      if (length > QUICK_BITS) continue;
      const int span = 1 << (QUICK_BITS - length);
      for (int at = code * span; at < (code + 1) * span; at++) table->quick[at] = (uint16_t)(length << 8 | symbol);
    }
  }
  return true;
}

// A.1.1 and A.2
static JpegRefusal lay_out(const Tables* tables, Plan* plan, Headers* headers) {
  const uint8_t* declared = tables->frame + 6;
  const int height = word_at(tables->frame + 1), width = word_at(tables->frame + 3), count = tables->frame[5];
  if (!height || !width) return BROKEN_HEADER;
  if (height > MAX_SIDE || width > MAX_SIDE || (int64_t)height * width > MAX_PIXELS) return TOO_LARGE;
  plan->component_count = count, plan->mcu_blocks = 0, plan->block_components = 0;
  const Component *luma = plan->components, *chroma = luma + count - 1;
  for (int index = 0; index < count; index++) {
    Component* own = &plan->components[index];
    own->across = declared[3 * index + 1] >> 4, own->down = declared[3 * index + 1] & 15;
    if (own->across < 1 || own->across > 4 || own->down < 1 || own->down > 4) return BROKEN_HEADER;
    if (count == 1) own->across = own->down = 1;
    own->height = divide_up(height * own->down, luma->down), own->width = divide_up(width * own->across, luma->across);
    own->first_block = plan->mcu_blocks;
    if (own->first_block + own->across * own->down > MAX_MCU_BLOCKS) return RARE_COLOURS;
    for (int block = 0; block < own->across * own->down; block++) {
      plan->block_components |= (unsigned)index << 2 * plan->mcu_blocks++;
    }
  }
  const bool halves_x = luma->across == 2 * chroma->across, halves_y = luma->down == 2 * chroma->down;
  if (count == 3) {
    const bool is_rgb = tables->is_marked_rgb || (declared[0] == 'R' && declared[3] == 'G' && declared[6] == 'B');
    if (is_rgb || declared[4] != declared[7]) return RARE_COLOURS;
    if (!(halves_x || luma->across == chroma->across) || !(halves_y || luma->down == chroma->down)) return RARE_COLOURS;
    if (declared[0] == declared[3] || declared[0] == declared[6] || declared[3] == declared[6]) return BROKEN_HEADER;
  }
  plan->mcus_across = divide_up(width, 8 * luma->across);
  const int mcus = plan->mcus_across * divide_up(height, 8 * luma->down);
  headers->layout = count == 1 ? JPEG_GREY : JPEG_444 + halves_x + 2 * halves_y;
  headers->blocks = mcus * plan->mcu_blocks;
  headers->interval_blocks = (tables->interval_mcus ? tables->interval_mcus : mcus) * plan->mcu_blocks;
  return TAKEN;
}

// B.2.3. Its last three bytes mean nothing in a sequential file, and Samsung's phones write zeros there.
static JpegRefusal read_scan(const Tables* tables, const uint8_t* data, int size, Plan* plan) {
  if (size < 6 || size != 4 + 2 * data[0]) return BROKEN_HEADER;
  if (data[0] != plan->component_count) return SEPARATE_SCANS;
  for (int index = 0; index < plan->component_count; index++) {
    const uint8_t *declared = tables->frame + 6 + 3 * index, *chosen = data + 1 + 2 * index;
    const int slot = declared[2], dc = chosen[1] >> 4, ac = chosen[1] & 15;
    if (chosen[0] != declared[0] || (slot | dc | ac) >= TABLE_SLOTS) return BROKEN_HEADER;
    if (!tables->has_quantisers[slot] || !tables->has_codes[0][dc] || !tables->has_codes[1][ac]) return NO_TABLES;
    Component* own = &plan->components[index];
    memcpy(own->quantisers, tables->quantisers[slot], sizeof own->quantisers);
    if (!build_huffman(&tables->codes[0][dc], 15, &own->dc)) return BROKEN_HEADER;
    if (!build_huffman(&tables->codes[1][ac], 255, &own->ac)) return BROKEN_HEADER;
  }
  return TAKEN;
}

static JpegRefusal read_segment(Tables* tables, int marker, const uint8_t* data, int size) {
  if (marker == BASELINE || marker == EXTENDED) return read_frame(tables, data, size);
  if (marker == QUANTISERS) return read_quantisers(tables, data, size);
  if (marker == HUFFMAN_TABLES) return read_codes(tables, data, size);
  if (marker == PROGRESSIVE_FRAME) return PROGRESSIVE;
  if (marker > BASELINE && marker <= LAST_FRAME) return RARE_CODING;
  if (marker == RESTART_INTERVAL && size == 2) return tables->interval_mcus = word_at(data), TAKEN;
  if (marker == ADOBE && size >= 12 && !memcmp(data, "Adobe", 5)) tables->is_marked_rgb |= data[11] != 1;
  return (marker >= APP0 && marker <= APP15) || marker == COMMENT ? TAKEN : BROKEN_HEADER;
}

static bool starts_with(const uint8_t* data, int size, const char* text) {
  return (size_t)size >= strlen(text) && !memcmp(data, text, strlen(text));
}

// FFmpeg acts on some comments and application segments, and mostly goes on doing so in later frames.
static JpegRefusal judge_video_note(int marker, const uint8_t* data, int size) {
  static const char* const comments[] = {"AVID", "CS=ITU601", "Intel(R) JPEG Library", "Metasoft", "MULTISCOPE", NULL};
  static const char* const applications[] = {"Exif", "LJIF", "_JPS", "colr", "rloc", "xfrm", "mrfx", NULL};
  if (marker < APP0) return TAKEN;
  for (const char* const* text = marker == COMMENT ? comments : applications; *text; text++) {
    if (starts_with(data, size, *text)) return INSTRUCTION;
  }
  if (marker == COMMENT) return TAKEN;
  if (starts_with(data, size, "AVI1") && size > 4 && data[4]) return FIELDS;
  // It looks for markers within a segment that has no room for a name, and within a JFIF thumbnail.
  const bool is_searched = size < 4 || (starts_with(data, size, "JFIF") && size > 14 && data[12] && data[13]);
  return is_searched && memchr(data, 0xFF, (size_t)size) ? BROKEN_HEADER : TAKEN;
}

// To libjpeg, an AC symbol with no size and fewer than 15 zeros ends the block. To FFmpeg, only the symbol 0 does.
static bool suit_ffmpeg(const Codes* codes, bool is_ac) {
  Huffman table;
  if (!build_huffman(codes, is_ac ? 255 : 15, &table) || !table.ends[16]) return false;
  for (int zeros = 1; zeros < 15; zeros++) {
    if (memchr(codes->symbols, zeros << 4, sizeof codes->symbols)) return false;
  }
  return true;
}

// FFmpeg starts with the standard's Huffman tables. It fails at a bad table even if the scan does not use it.
static JpegRefusal complete_video_tables(Tables* tables, Headers* headers) {
  for (int slot = 0; slot < TABLE_SLOTS; slot++) {
    for (int index = 0; tables->has_quantisers[slot] && index < 64; index++) {
      if (!tables->quantisers[slot][index]) return BROKEN_HEADER;
    }
    for (int is_ac = 0; is_ac < 2; is_ac++) {
      Codes* codes = &tables->codes[is_ac][slot];
      const Codes* standard = slot < STANDARD_SLOTS ? &STANDARD_CODES[is_ac][slot] : NULL;
      if (!tables->has_codes[is_ac][slot]) {
        if (standard) *codes = *standard, tables->has_codes[is_ac][slot] = headers->lacks_codes = true;
      } else if (!standard || memcmp(codes, standard, sizeof *codes)) {
        if (!suit_ffmpeg(codes, is_ac)) return BROKEN_HEADER;
        headers->has_own_codes |= slot < STANDARD_SLOTS;
      }
    }
  }
  return TAKEN;
}

// FFmpeg stretches the planes of other samplings by itself, and takes some letters as the names of RGB components.
static JpegRefusal lay_out_video(const Tables* tables, const Plan* plan, Headers* headers) {
  const uint8_t* declared = tables->frame + 6;
  const int factors = declared[1] << 8 | declared[4];
  if (factors != 0x2111 && factors != 0x2212 && factors != 0x2211) return RARE_SAMPLING;
  if (declared[0] >= 'A') return RARE_COLOURS;
  headers->layout = factors == 0x2211 ? YUV_420 : YUV_422;
  return plan->components->height % 2 || plan->components->width % 2 ? ODD_SIZE : TAKEN;
}

JpegRefusal read_headers(uint8_t* file, size_t size, bool is_video, Plan* plan, Headers* headers) {
  Tables tables = {0};
  *headers = (Headers){0}, plan->is_video = is_video;
  for (size_t at = 2;;) {
    while (at + 1 < size && file[at] == 0xFF && file[at + 1] == 0xFF) at++;  // Fill bytes
    if (at + 4 > size) return CUT_OFF;
    const uint8_t* segment = file + at;
    const int marker = segment[1], length = word_at(segment + 2);
    if (segment[0] != 0xFF || length < 2) return BROKEN_HEADER;
    if ((at += 2 + (size_t)length) > size) return CUT_OFF;
    if (marker == SCAN) {
      headers->scan_start = at;
      JpegRefusal refusal = tables.has_frame ? lay_out(&tables, plan, headers) : BROKEN_HEADER;
      if (is_video && !refusal) refusal = lay_out_video(&tables, plan, headers);
      if (is_video && !refusal) refusal = complete_video_tables(&tables, headers);
      return refusal ? refusal : read_scan(&tables, segment + 4, length - 2, plan);
    }
    JpegRefusal refusal = read_segment(&tables, marker, segment + 4, length - 2);
    if (is_video && !refusal) refusal = judge_video_note(marker, segment + 4, length - 2);
    if (refusal) return refusal;
    if (marker == APP1 && !is_video) {
      memmove(file + headers->exif_size, segment, 2 + (size_t)length);
      headers->exif_size += 2 + (size_t)length;
    }
  }
}
