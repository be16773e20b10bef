// Walks the Huffman codes of a baseline JPEG, to find out whether they are sound. The hardware engine
// does not say: it decodes damaged data in its own way, and leaves missing blocks unwritten.
//
// Each thread walks one stretch of the scan, from where its predecessor stopped. At first that is a
// guess, but Huffman codes fall into step by themselves, so a few launches make all stretches join up.

typedef unsigned char Byte;
typedef unsigned long long State;  // The bit's position, the block within its MCU, the next coefficient.

// scan_check.py mirrors the verdicts, and this size.
enum Verdict { UNDECIDED, SOUND, UNSOUND };
struct Stretch {
  State start, stop;
  int blocks, blocks_before_restart, restarts;
  Byte first_restart_marker, is_broken, is_last, unused;
};

// Mirrored by JOB in scan_check.py. Offsets count from the start of the file.
struct Job {
  const Byte* file;
  Stretch* stretches;
  int* verdict;  // Null in a launch that walks; set in one that judges the walk.
  int scan_start, file_bytes, stretch_bytes;
  int blocks, luma_blocks, mcu_blocks, restart_blocks;
  int tables[3][2];  // For each component, the DC and the AC table.
};

struct Jobs { Job at[JOBS_PER_LAUNCH]; };

enum { AT_MARKER = -1, NO_SUCH_CODE = -2, FIRST_RESTART = 0xD0, END_OF_IMAGE = 0xD9 };

// The host puts an invalid marker after the file, so nothing is read beyond that.
__device__ inline int next_bit(const Byte* file, unsigned& position) {
  const Byte* byte = file + position / 8;
  if (byte[0] == 0xFF && byte[1] != 0) return AT_MARKER;
  const int bit = byte[0] >> (7 - position % 8) & 1;
  if (++position % 8 == 0 && byte[0] == 0xFF) position += 8;  // A zero is stuffed after each 0xFF.
  return bit;
}

// A table is sixteen counts of codes by length, then the symbols in the order of their codes.
__device__ inline int next_symbol(const Byte* file, const Byte* table, unsigned& position) {
  int rank = 0, shorter = 0;
  for (int length = 0; length < 16; ++length) {
    const int bit = next_bit(file, position);
    if (bit == AT_MARKER) return AT_MARKER;
    rank = 2 * rank + bit;
    if (rank < table[length]) return table[16 + shorter + rank];
    rank -= table[length];
    shorter += table[length];
  }
  return NO_SUCH_CODE;
}

__device__ inline void walk(const Job& job, int index) {
  const int first_byte = job.scan_start + index * job.stretch_bytes;
  if (first_byte > job.file_bytes) return;
  const unsigned limit = 8u * (first_byte + job.stretch_bytes);

  // The predecessor may be writing this. No matter: only stretches that join up are trusted.
  State start = index ? ((volatile Stretch*)job.stretches)[index - 1].stop : 0;
  if (!start) start = (State)first_byte * 8 << 16;
  if (start == job.stretches[index].start) return;

  Stretch walked = {start};
  unsigned position = start >> 16;
  int block = start >> 8 & 255, coefficient = start & 255;
  while (position < limit && !walked.is_last) {
    const unsigned before = position;
    const int component = block < job.luma_blocks ? 0 : block - job.luma_blocks + 1;
    int symbol = next_symbol(job.file, job.file + job.tables[component][coefficient > 0], position);
    const bool in_code = symbol == AT_MARKER;
    for (int bits = symbol < 0 ? 0 : symbol & 15; bits && symbol >= 0; --bits) {
      if (next_bit(job.file, position) == AT_MARKER) symbol = AT_MARKER;
    }

    if (symbol == AT_MARKER) {  // Only the padding of an MCU's last byte may run into a marker.
      const unsigned padding = position - before - (job.file[before / 8] == 0xFF && position > before ? 8 : 0);
      walked.is_broken |= !in_code || block || coefficient || padding >= 8;
      const int marker = job.file[position / 8 + 1];
      if ((marker & ~7) != FIRST_RESTART) {
        walked.is_last = 1;
        walked.is_broken |= marker != END_OF_IMAGE;
      } else {
        if (!walked.restarts) walked.blocks_before_restart = walked.blocks, walked.first_restart_marker = marker;
        walked.is_broken |= walked.blocks != walked.blocks_before_restart + walked.restarts * job.restart_blocks;
        walked.is_broken |= marker % 8 != (walked.first_restart_marker + walked.restarts++) % 8;
      }
      position = (position / 8 + 2) * 8;
      block = coefficient = 0;
      continue;
    }

    const int zeros = symbol >> 4, size = symbol & 15;
    const bool ends_block = coefficient && !size && zeros != 15;
    walked.is_broken |= symbol < 0 || (coefficient ? size > 10 || (ends_block && zeros) : symbol > 11);
    coefficient = symbol < 0 || ends_block ? 64 : coefficient ? coefficient + zeros + 1 : 1;
    if (coefficient >= 64) {
      walked.is_broken |= coefficient > 64;
      walked.blocks += 1;
      block = (block + 1) % job.mcu_blocks;
      coefficient = 0;
    }
  }
  walked.stop = walked.is_last ? 0 : (State)position << 16 | block << 8 | coefficient;
  job.stretches[index] = walked;
}

// The walk is sound if it meets every block, and every restart marker in its place and order.
__device__ inline Verdict judge(const Job& job) {
  int blocks = 0, restarts = 0;
  for (const Stretch* stretch = job.stretches;; ++stretch) {
    const Stretch walked = *stretch;
    if (walked.is_broken) return UNSOUND;
    if (walked.restarts) {
      if (walked.first_restart_marker % 8 != restarts % 8) return UNSOUND;
      if (blocks + walked.blocks_before_restart != (restarts + 1) * job.restart_blocks) return UNSOUND;
    }
    blocks += walked.blocks;
    restarts += walked.restarts;
    if (walked.is_last) {
      return blocks == job.blocks && restarts == (blocks - 1) / job.restart_blocks ? SOUND : UNSOUND;
    }
    if (stretch[1].start != walked.stop) return UNDECIDED;
  }
}

extern "C" __global__ void run(const Jobs jobs) {
  const Job job = jobs.at[blockIdx.y];
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (!job.verdict) walk(job, index);
  else if (!index) *job.verdict = judge(job);
}
