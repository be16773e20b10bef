// Decodes sequential Huffman JPEG into the planes that libjpeg gives, or for the frames of a video, FFmpeg. A row of the
// grid serves each file.
//
// Each thread walks one stretch of the scan, from where its predecessor stopped. At first that is a guess, but Huffman
// codes mostly fall into step by themselves, so a few rounds join the stretches up. Where they do not, as in flat
// areas, the rest are joined one after another: first within groups, and then across them.
//
// The scan is untrusted. A walk uses at least one bit a step, and stops at its stretch's end.
#include "jpeg_plan.h"

typedef unsigned char Byte;
typedef unsigned long long State;  // The bit's position, the block within its MCU, the next coefficient.

// Mirrored in jpeg_decoder.py, as are `Argument` and the sizes of `Sums` and `Walk`.
enum Verdict { SOUND, DAMAGED, NEVER_IN_STEP, TOO_STRONG };
enum { MAX_SERIAL_WALKS = 8192, MAX_SPARE_BYTES = 8 };

// Blocks finished, and each component's DC value. Garbage may make them wrap.
struct alignas(16) Sums { unsigned blocks, y, u, v; };

struct Walk {
  State start, stop;
  Sums own;
  Sums before;  // Since the start of its restart interval or of its group, whichever is later.
};

struct Argument {
  Byte* uploaded;
  Walk* walks;
  Sums* before_groups;
  short* coefficients;  // Cleared beforehand. Blocks are in the scan's order, and coefficients in zigzag order.
  Byte* samples;
  long long plans_at;
};

struct File {
  const Plan& plan;
  int& verdict;
  const unsigned* scan;
  const Stretch* stretches;
  Walk* walks;
  Sums* before_groups;
  short* coefficients;
};

__device__ inline File own_file(const Argument& batch) {
  const Plan& plan = ((const Plan*)(batch.uploaded + batch.plans_at))[blockIdx.y];
  return {plan,
          ((int*)batch.uploaded)[blockIdx.y],
          (const unsigned*)(batch.uploaded + plan.scan_at),
          (const Stretch*)(batch.uploaded + plan.stretches_at),
          batch.walks + plan.first_walk,
          batch.before_groups + plan.first_group,
          batch.coefficients + 64 * plan.first_block};
}

__device__ inline int own_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ inline Sums operator+(const Sums& a, const Sums& b) {
  return {a.blocks + b.blocks, a.y + b.y, a.u + b.u, a.v + b.v};
}

__device__ inline bool share_interval(const File& file, int first, int second) {
  return file.stretches[first].end_block == file.stretches[second].end_block;
}

__device__ inline State word_at(const unsigned* scan, int index) {
  const unsigned word = scan[index];
  return word << 24 | (word << 8 & 0xFF0000) | (word >> 8 & 0xFF00) | word >> 24;
}

// The length times 256 plus the symbol, of the code that these 16 bits start with. Where there is none, the length is 17.
__device__ inline int look_up(const Huffman& table, int bits) {
  if (const int entry = table.quick[bits >> (16 - QUICK_BITS)]) return entry;
  int length = QUICK_BITS + 1;
  for (int shorter = QUICK_BITS + 1; shorter <= 16; ++shorter) length += bits >= table.ends[shorter];
  return length << 8 | (length > 16 ? 0 : table.symbols[table.offsets[length] + (bits >> (16 - length))]);
}

// Webcams leave a few after a frame's last block, and FFmpeg passes over them.
__device__ inline bool may_have_spare_bytes(const File& file, int index) {
  return file.plan.is_video && share_interval(file, index, file.plan.stretch_count - 1);
}

// Whether a walk that writes has stopped where it should. An interval's last block must end in its last byte.
__device__ inline bool ends_well(const File& file, int index, unsigned blocks, int position, State window) {
  const unsigned end_block = file.stretches[index].end_block;
  const int spare_bits = 8 * file.stretches[index + 1].first_byte - position;
  const bool goes_on = share_interval(file, index, index + 1);
  if (may_have_spare_bytes(file, index)) {
    const unsigned unread_bits = 8 * file.stretches[file.plan.stretch_count].first_byte - position;
    return blocks < end_block ? goes_on : unread_bits < 8 * (1 + MAX_SPARE_BYTES);
  }
  if (goes_on) return spare_bits <= 0;
  if (blocks != end_block || spare_bits < 0 || spare_bits >= 8) return false;
  const int padding = (int)(window >> 56) >> (8 - spare_bits);  // FFmpeg misses a restart marker after mixed bits.
  return !file.plan.is_video || padding == 0 || padding == (1 << spare_bits) - 1;
}

// Adds to the sums, and returns where it stopped. To write, both they and the start must be the true ones.
template <bool WRITES>
__device__ inline State walk(const File& file, int index, State start, Sums& sums) {
  const int end = 8 * file.stretches[index + 1].first_byte, mcu_blocks = file.plan.mcu_blocks;
  const unsigned end_block = file.stretches[index].end_block, block_components = file.plan.block_components;
  int position = start >> 16, block = start >> 8 & 255, coefficient = start & 255;
  int next_word = position / 32 + 2, held = 64 - position % 32;
  State window = (word_at(file.scan, next_word - 2) << 32 | word_at(file.scan, next_word - 1)) << position % 32;
  bool is_damaged = false, is_dc_wild = false;

  while (position < end && (!WRITES || sums.blocks < end_block)) {
    if (held < 32) window |= word_at(file.scan, next_word++) << (32 - held), held += 32;
    const int component = block_components >> 2 * block & 3;
    const Component& tables = file.plan.components[component];
    const int entry = look_up(coefficient ? tables.ac : tables.dc, window >> 48);
    const int length = entry >> 8, zeros = entry >> 4 & 15, size = entry & 15;
    const int raw = (unsigned)(window << length >> 33) >> (31 - size);
    int value = 2 * raw >> size ? raw : raw + 1 - (1 << size);
    window <<= length + size, held -= length + size, position += length + size;

    const bool is_dc = !coefficient;
    if (is_dc) value = component == 0 ? sums.y += value : component == 1 ? sums.u += value : sums.v += value;
    coefficient = is_dc || size || zeros == 15 ? coefficient + zeros : 63;
    if (WRITES) {
      is_damaged |= length > 16 || value != (short)value || (size && coefficient > 63);
      // FFmpeg's running DC value has 16 bits, also in blocks outside the picture, which `write_samples` never sees.
      if (is_dc) is_dc_wild |= (unsigned)value * tables.quantisers[0] + 16384 >= 32768;
      if (value && coefficient <= 63) file.coefficients[64LL * sums.blocks + coefficient] = value;
    }
    if (++coefficient > 63) coefficient = 0, block = block + 1 == mcu_blocks ? 0 : block + 1, ++sums.blocks;
  }

  if (WRITES) {
    if (held < 8) window |= word_at(file.scan, next_word) << (32 - held);
    is_damaged |= is_dc_wild && file.plan.is_video;
    if (is_damaged || !ends_well(file, index, sums.blocks, position, window)) file.verdict = DAMAGED;
  }
  return (State)position << 16 | block << 8 | coefficient;
}

__device__ inline void walk_from(const File& file, int index, State start) {
  Sums sums = {};
  const State stop = walk<false>(file, index, start, sums);
  file.walks[index].start = start, file.walks[index].own = sums;
  ((volatile Walk*)file.walks)[index].stop = stop;
}

// Returns whether it had to walk. The predecessor may be at work too. No matter: the last to look is on its own.
__device__ inline bool join_up(const File& file, int index) {
  if (!share_interval(file, index - 1, index)) return false;
  const State start = ((volatile Walk*)file.walks)[index - 1].stop;
  if (start == file.walks[index].start) return false;
  walk_from(file, index, start);
  return true;
}

__device__ inline int group_end(const File& file, int first) {
  return first + GROUP_STRETCHES < file.plan.stretch_count ? first + GROUP_STRETCHES : file.plan.stretch_count;
}

// Returns how many it had to walk.
__device__ inline int join_group(const File& file, int first) {
  int walked = 0;
  Sums sums = {};
  for (int index = first, end = group_end(file, first); index < end; ++index) {
    walked += join_up(file, index);
    if (!share_interval(file, index - 1, index)) sums = {(unsigned)file.stretches[index - 1].end_block};
    file.walks[index].before = sums;
    sums = sums + file.walks[index].own;
  }
  return walked;
}

__device__ inline Sums sums_before(const File& file, int index) {
  const int group = index / GROUP_STRETCHES;
  const Sums within = file.walks[index].before;
  return share_interval(file, group * GROUP_STRETCHES - 1, index) ? file.before_groups[group] + within : within;
}

extern "C" __global__ void guess(const Argument batch) {
  const File file = own_file(batch);
  const int index = own_index();
  if (index < file.plan.stretch_count) walk_from(file, index, (State)file.stretches[index].first_byte * 8 << 16);
}

extern "C" __global__ void join_neighbours(const Argument batch) {
  const File file = own_file(batch);
  if (own_index() < file.plan.stretch_count) join_up(file, own_index());
}

extern "C" __global__ void join_groups(const Argument batch) {
  const File file = own_file(batch);
  join_group(file, own_index() * GROUP_STRETCHES);
}

extern "C" __global__ void join_file(const Argument batch) {
  if (own_index()) return;
  const File file = own_file(batch);
  Sums sums = {};
  for (int first = 0, walked = 0; first < file.plan.stretch_count; first += GROUP_STRETCHES) {
    if (join_up(file, first)) walked += 1 + join_group(file, first);
    if (walked > MAX_SERIAL_WALKS) {
      file.verdict = NEVER_IN_STEP;
      return;
    }
    const int last = group_end(file, first) - 1;
    file.before_groups[first / GROUP_STRETCHES] = sums;
    sums = sums_before(file, last) + file.walks[last].own;
  }
}

extern "C" __global__ void write_coefficients(const Argument batch) {
  const File file = own_file(batch);
  const int index = own_index();
  if (index >= file.plan.stretch_count || file.verdict) return;
  Sums sums = sums_before(file, index);
  const bool is_spare = sums.blocks >= file.stretches[index].end_block && may_have_spare_bytes(file, index);
  if (!is_spare) walk<true>(file, index, file.walks[index].start, sums);
}

// One pass of libjpeg's "islow" inverse DCT, whose constants have 13 fractional bits. Unsigned, as garbage may wrap.
template <int STEP, int SHIFT>
__device__ inline void inverse_dct(int* line) {
  unsigned in[8];
  for (int index = 0; index < 8; ++index) in[index] = line[index * STEP];
  const unsigned half = 1 << (SHIFT - 1);
  const unsigned outer = ((in[0] + in[4]) << 13) + half, inner = ((in[0] - in[4]) << 13) + half;
  const unsigned outer_turn = 10703 * in[2] + 4433 * in[6], inner_turn = 4433 * in[2] - 10704 * in[6];
  const unsigned even[] = {outer + outer_turn, inner + inner_turn, inner - inner_turn, outer - outer_turn};
  // Its butterflies multiplied out, which is why like cosines differ in their last digit.
  const unsigned odd[] = {11363 * in[1] + 9633 * in[3] + 6437 * in[5] + 2260 * in[7],
                          9633 * in[1] - 2259 * in[3] - 11362 * in[5] - 6436 * in[7],
                          6437 * in[1] - 11362 * in[3] + 2261 * in[5] + 9633 * in[7],
                          2260 * in[1] - 6436 * in[3] + 9633 * in[5] - 11363 * in[7]};
  for (int index = 0; index < 4; ++index) {
    line[index * STEP] = (int)(even[index] + odd[index]) >> SHIFT;
    line[(7 - index) * STEP] = (int)(even[index] - odd[index]) >> SHIFT;
  }
}

// One pass of FFmpeg's "simple" inverse DCT, whose constants have 14 fractional bits.
template <int STEP, int SHIFT>
__device__ inline void video_inverse_dct(int* line, unsigned half) {
  unsigned in[8];
  for (int index = 0; index < 8; ++index) in[index] = line[index * STEP];
  const unsigned outer = 16383 * (in[0] + in[4]) + half, inner = 16383 * (in[0] - in[4]) + half;
  const unsigned outer_turn = 21407 * in[2] + 8867 * in[6], inner_turn = 8867 * in[2] - 21407 * in[6];
  const unsigned even[] = {outer + outer_turn, inner + inner_turn, inner - inner_turn, outer - outer_turn};
  const unsigned odd[] = {22725 * in[1] + 19266 * in[3] + 12873 * in[5] + 4520 * in[7],
                          19266 * in[1] - 4520 * in[3] - 22725 * in[5] - 12873 * in[7],
                          12873 * in[1] - 22725 * in[3] + 4520 * in[5] + 19266 * in[7],
                          4520 * in[1] - 12873 * in[3] + 19266 * in[5] - 22725 * in[7]};
  for (int index = 0; index < 4; ++index) {
    line[index * STEP] = (int)(even[index] + odd[index]) >> SHIFT;
    line[(7 - index) * STEP] = (int)(even[index] - odd[index]) >> SHIFT;
  }
}

// Whether all are from -LIMIT up to LIMIT, which is a power of two.
template <unsigned LIMIT>
__device__ inline bool are_within(const int (&block)[64]) {
  unsigned all = 0;
#pragma unroll
  for (int index = 0; index < 64; ++index) all |= block[index] + LIMIT;
  return all < 2 * LIMIT;
}

// The order is the same from either end.
__device__ inline int zigzag_index(int row, int column) {
  const bool is_late = row + column > 7;
  if (is_late) row = 7 - row, column = 7 - column;
  const int diagonal = row + column, index = diagonal * (diagonal + 1) / 2 + (diagonal % 2 ? row : column);
  return is_late ? 63 - index : index;
}

__device__ inline void dequantise(const short* coefficients, const Component& component, int (&block)[64]) {
  struct alignas(16) Coded { short at[64]; };
  const Coded coded = *(const Coded*)coefficients;
#pragma unroll
  for (int index = 0; index < 64; ++index) {
    const int from = zigzag_index(index / 8, index % 8);
    block[index] = coded.at[from] * component.quantisers[from];
  }
}

// Returns whether all variants of libjpeg agree. Its vector code adds in 16 bits, and its plain code wraps its result.
__device__ inline bool restore_still(int (&block)[64]) {
  bool is_agreed = are_within<16384>(block);
#pragma unroll
  for (int column = 0; column < 8; ++column) inverse_dct<8, 11>(block + column);
  is_agreed &= are_within<16384>(block);
#pragma unroll
  for (int row = 0; row < 8; ++row) inverse_dct<1, 18>(block + 8 * row);
  return is_agreed & are_within<512>(block);
}

// Returns whether all variants of FFmpeg agree. Between the passes it keeps 16 bits, which wrap or saturate.
__device__ inline bool restore_video(int (&block)[64]) {
  bool is_agreed = are_within<16384>(block);
  block[0] = (unsigned)block[0] + 1024;  // It adds mid-grey here, where it sways the rounding.
#pragma unroll
  for (int row = 0; row < 8; ++row) {
    int* line = block + 8 * row;
    const bool is_flat = !(line[1] | line[2] | line[3] | line[4] | line[5] | line[6] | line[7]);
    video_inverse_dct<1, 11>(line, 1024u + (is_flat ? line[0] : 0));  // A flat row has the exact gain, 16384.
  }
  is_agreed &= are_within<32768>(block);
#pragma unroll
  for (int column = 0; column < 8; ++column) {
    is_agreed &= block[column] < 32768 - 32;
    video_inverse_dct<8, 20>(block + column, 32 * 16383);
  }
#pragma unroll
  for (int index = 0; index < 64; ++index) block[index] -= 128;
  return is_agreed;
}

// A thread for each block, in the order of the planes.
extern "C" __global__ void write_samples(const Argument batch) {
  const File file = own_file(batch);
  if (file.verdict) return;
  const Component* own = file.plan.components;
  Byte* plane = batch.samples + file.plan.first_sample;
  int index = own_index();
  for (int blocks; index >= (blocks = (own->height + 7) / 8 * ((own->width + 7) / 8)); index -= blocks) {
    plane += own->height * own->width;
    if (++own == file.plan.components + file.plan.component_count) return;
  }
  const int width = own->width, height = own->height, y = index / ((width + 7) / 8), x = index % ((width + 7) / 8);
  const int mcu = y / own->down * file.plan.mcus_across + x / own->across;
  const int coded = mcu * file.plan.mcu_blocks + own->first_block + y % own->down * own->across + x % own->across;

  int block[64];
  dequantise(file.coefficients + 64LL * coded, *own, block);
  if (!(file.plan.is_video ? restore_video(block) : restore_still(block))) file.verdict = TOO_STRONG;
#pragma unroll
  for (int row = 0; row < 8; ++row) {
    unsigned long long eight = 0;
#pragma unroll
    for (int column = 7; column >= 0; --column) {
      const int level = block[8 * row + column] + 128;
      eight = eight << 8 | (level < 0 ? 0 : level > 255 ? 255 : level);
    }
    if (8 * y + row >= height) return;
    Byte* to = plane + (8 * y + row) * width + 8 * x;
    if (8 * x + 8 <= width && (unsigned long long)to % 8 == 0) *(unsigned long long*)to = eight;
    else for (int column = 0; column < 8 && 8 * x + column < width; ++column) to[column] = eight >> 8 * column;
  }
}
