// Colour conversion, rotation and resize in one pass, in the integer arithmetic of swscale, libjpeg and cv::resize.
//
// Build it without fused multiply-add: that would change the resize weights.

enum Layout { BGR, NV12, P010, JPEG_GREY, JPEG_444, JPEG_422, JPEG_440, JPEG_420, YUV_422, YUV_420 };
enum Orientation { FLIP_X = 1, FLIP_Y = 2, TRANSPOSE = 4 };

typedef unsigned char Byte;
typedef unsigned long long Node;  // Red, green and blue, in 16 bits each from the lowest.

// Mirrored by JOB in draw.py.
struct Job {
  const Byte* source;
  Byte* output;
  const Node* table;  // For HDR: 65 nodes along each of red, green and blue.
  double step_y, step_x;
  int layout, orientation;
  int stored_h, stored_w, resized_h, resized_w;
  int crop_h, crop_w, crop_x, crop_y;  // The part of the shown picture that is drawn.
  int black, luma, v_to_red, u_to_blue, u_to_green, v_to_green, chroma_down, chroma_right;
  int as_rgb;
  int count;  // Pictures lie back to back, and so do their results. A layer of the grid serves each.
  long long source_bytes;
};

struct Pixel { int b, g, r; };
struct Tap { int first, second, first_weight, second_weight; };

__device__ inline int clamp(int value, int high) {
  return value < 0 ? 0 : value > high ? high : value;
}

__device__ inline Pixel saturate(int b, int g, int r) {
  return {clamp(b, 255), clamp(g, 255), clamp(r, 255)};
}

// swscale's vector code has gains of 13 fractional bits, and floors every product on its own.
__device__ inline int coarse(int gain) { return (gain + 4) >> 3; }
__device__ inline int scaled(int eighths, int gain) { return eighths * coarse(gain) >> 16; }

// All three are in eighths of an 8-bit level, from black and from grey.
__device__ inline Pixel from_yuv(const Job& job, int y, int u, int v) {
  const int luma = scaled(y, job.luma);
  return saturate(luma + scaled(u, job.u_to_blue), luma + scaled(u, job.u_to_green) + scaled(v, job.v_to_green),
                  luma + scaled(v, job.v_to_red));
}

// With 8 bits, swscale takes the nearest chroma sample.
__device__ inline Pixel video_pixel(const Job& job, int x, int y) {
  const Byte* chroma = job.source + (job.stored_h + y / 2) * job.stored_w + (x & ~1);
  const int luma = job.source[y * job.stored_w + x];
  return from_yuv(job, 8 * (luma - job.black), 8 * (chroma[0] - 128), 8 * (chroma[1] - 128));
}

__device__ inline Pixel planar_pixel(const Job& job, int x, int y) {
  const int halves_y = job.layout == YUV_420, width = job.stored_w / 2, height = job.stored_h >> halves_y;
  const Byte* u = job.source + job.stored_h * job.stored_w + (y >> halves_y) * width + x / 2;
  const int luma = job.source[y * job.stored_w + x];
  return from_yuv(job, 8 * (luma - job.black), 8 * (u[0] - 128), 8 * (u[height * width] - 128));
}

struct Cubic { int first, weights[4]; };

// swscale's bicubic filter (a = -0.6) at a position in quarters of a sample. It rounds the running sum of the weights,
// gives those beyond an edge to the edge, and starts one tap late at the first positions.
__device__ inline Cubic cubic(int quarters, int size, int one) {
  const int below = (quarters - 4) >> 2, towards_zero = (quarters - 6) / 4;
  Cubic filter = {below > towards_zero ? below : towards_zero};
  int sums[4], sum = 0;
  for (int tap = 0; tap < 4; ++tap) {
    const int offset = 4 * (filter.first + tap) - quarters, d = offset < 0 ? -offset : offset;
    sums[tap] = sum += d < 4 ? (7 * d - 48) * d * d + 320 : d < 8 ? -3 * (d - 4) * (d - 8) * (d - 8) : 0;
  }
  for (int tap = 0, before = 0; tap < 4; before += filter.weights[tap++]) {
    const int at = filter.first + tap;
    const int rounded = (2 * one * (sums[tap] + sum) + sum) / (2 * sum) - one;  // The sum may be negative.
    filter.weights[tap] = (at < 0 ? 0 : at >= size - 1 ? one : rounded) - before;
  }
  return filter;
}

// swscale's plain code moves along a table of luma's levels, by a number of steps for each chroma sample.
__device__ inline int table_steps(const Job& job, int chroma, int gain) {
  const int slope = (gain * 65536LL + 32768) / job.luma;
  return (clamp((chroma + (1 << 18)) >> 19, 255) * slope >> 16) - (slope >> 9);
}

__device__ inline int table_level(const Job& job, int steps) { return ((steps + 326) * job.luma + 32768 >> 16) - 400; }

// With 10 bits, swscale filters chroma for each row and pair of columns. The last two rows take its plain code.
__device__ inline Pixel ten_bit_pixel(const Job& job, int x, int y) {
  const unsigned short* samples = (const unsigned short*)job.source;
  const int height = job.stored_h / 2, width = job.stored_w / 2, luma = samples[y * job.stored_w + x] >> 6;
  const Cubic across = cubic(x / 2 * 4 + 1 - job.chroma_right, width, 1 << 14);
  const Cubic down = cubic(2 * y - job.chroma_down, height, 1 << 12);
  const int dropped_bits = y < job.stored_h - 2 ? 16 : 0;
  int chroma[2] = {};
  for (int row = 0; row < 4; ++row) {
    const unsigned short* pairs = samples + (job.stored_h + clamp(down.first + row, height - 1)) * job.stored_w;
    for (int plane = 0; plane < 2; ++plane) {
      int sum = 0;
      for (int tap = 0; tap < 4; ++tap) {
        sum += (pairs[2 * clamp(across.first + tap, width - 1) + plane] >> 6) * across.weights[tap];
      }
      chroma[plane] += (sum < 1 << 24 ? sum >> 9 : 32767) * down.weights[row] >> dropped_bits;
    }
  }
  const int u = chroma[0], v = chroma[1], level = (luma + 2) >> 2;
  if (dropped_bits) return from_yuv(job, 2 * luma + 4 - 8 * job.black, u + 4 - 1024, v + 4 - 1024);
  const int green = table_steps(job, u, job.u_to_green) + table_steps(job, v, job.v_to_green);
  return saturate(table_level(job, level + table_steps(job, u, job.u_to_blue)), table_level(job, level + green),
                  table_level(job, level + table_steps(job, v, job.v_to_red)));
}

// Luma and chroma have 17 bits, from black and from grey. The sums wrap around as swscale's do.
__device__ inline Pixel from_deep_yuv(const Job& job, int y, int u, int v, int bias, int shift) {
  const unsigned luma = y * coarse(job.luma) + bias;
  return {(int)(luma + u * coarse(job.u_to_blue)) >> shift,
          (int)(luma + u * coarse(job.u_to_green) + v * coarse(job.v_to_green)) >> shift,
          (int)(luma + v * coarse(job.v_to_red)) >> shift};
}

// A 10-bit pixel in 16-bit RGB. On this route swscale filters chroma only downwards, and from the top of its rows.
__device__ inline Pixel deep_pixel(const Job& job, int x, int y) {
  const unsigned short* samples = (const unsigned short*)job.source;
  const int height = job.stored_h / 2, luma = samples[y * job.stored_w + x] >> 6;
  const unsigned short* pairs = samples + job.stored_h * job.stored_w + (x & ~1);
  const Cubic down = cubic(2 * y, height, 1 << 12);
  int u = 0, v = 0;
  for (int row = 0; row < 4; ++row) {
    const unsigned short* pair = pairs + clamp(down.first + row, height - 1) * job.stored_w;
    u += ((pair[0] >> 6) - 512) * down.weights[row], v += ((pair[1] >> 6) - 512) * down.weights[row];
  }
  const Pixel centred = from_deep_yuv(job, 128 * luma - 512 * job.black, u >> 5, v >> 5, (1 << 13) - (1 << 29), 14);
  return {clamp(centred.b + 32768, 65535), clamp(centred.g + 32768, 65535), clamp(centred.r + 32768, 65535)};
}

__device__ inline int larger(int a, int b) { return a > b ? a : b; }
__device__ inline int smaller(int a, int b) { return a < b ? a : b; }

// Tetrahedral interpolation: it crosses the cell one axis at a time, starting where the colour is furthest along.
// Where two axes tie, the node between them has no weight.
__device__ inline Pixel looked_up(const Node* table, const Pixel& colour) {
  enum { BLUE = 1, GREEN = 65, RED = 65 * 65, ACROSS = RED + GREEN + BLUE };
  const Node* cell = table + (colour.r >> 10) * RED + (colour.g >> 10) * GREEN + (colour.b >> 10);
  const int r = colour.r & 1023, g = colour.g & 1023, b = colour.b & 1023;
  const int most = larger(r, larger(g, b)), least = smaller(r, smaller(g, b)), middle = r + g + b - most - least;
  const int first = r == most ? RED : g == most ? GREEN : BLUE, last = r == least ? RED : g == least ? GREEN : BLUE;
  const Node nodes[4] = {cell[0], cell[first], cell[ACROSS - last], cell[ACROSS]};
  const int weights[4] = {1024 - most, most - middle, middle - least, least};
  Pixel sum = {};
  for (int at = 0; at < 4; ++at) {
    sum.r += weights[at] * (int)(nodes[at] & 65535);
    sum.g += weights[at] * (int)(nodes[at] >> 16 & 65535);
    sum.b += weights[at] * (int)(nodes[at] >> 32 & 65535);
  }
  return {sum.b >> 10, sum.g >> 10, sum.r >> 10};
}

// After the table, swscale goes to BT.601 YUV, moves chroma as if it were still subsampled, and returns by the video's
// own matrix.
__device__ inline Pixel mapped_pixel(const Job& job, int x, int y) {
  const Cubic down = cubic(4 * y - 2 * job.chroma_down, job.stored_h, 1 << 12);
  int luma = 0, u = 512, v = 512;
  for (int tap = 0; tap < 4; ++tap) {
    const int row = down.first + tap;
    if (!down.weights[tap] && row != y) continue;  // No row beyond an edge has weight.
    const Pixel p = looked_up(job.table, deep_pixel(job, x, row));
    if (row == y) luma = (8414 * p.r + 16519 * p.g + 3208 * p.b + (1 << 14)) >> 16;
    u += ((14392 * p.b - 4865 * p.r - 9528 * p.g + (1 << 14)) >> 16) * down.weights[tap];
    v += ((14392 * p.r - 12061 * p.g - 2332 * p.b + (1 << 14)) >> 16) * down.weights[tap];
  }
  const Pixel pixel = from_deep_yuv(job, 4 * luma, u >> 10, v >> 10, 1 << 21, 22);
  return saturate(pixel.b, pixel.g, pixel.r);
}

// libjpeg's "fancy" upsampling: 3/4 of the nearest sample and 1/4 of the next, on each axis.
__device__ inline int jpeg_chroma(const Job& job, int plane, int x, int y) {
  const int halves_x = job.layout == JPEG_422 || job.layout == JPEG_420, halves_y = job.layout >= JPEG_440;
  const int width = (job.stored_w + halves_x) >> halves_x, height = (job.stored_h + halves_y) >> halves_y;
  const Byte* samples = job.source + job.stored_h * job.stored_w + plane * height * width;
  const Byte* near_row = samples + (y >> halves_y) * width;
  if (job.layout == JPEG_444 || (halves_x && width <= 2)) return near_row[x >> halves_x];  // Too narrow to blend.

  const int odd = x & 1, near = x / 2, far = clamp(near + 2 * odd - 1, width - 1);
  if (job.layout == JPEG_422) return (3 * near_row[near] + near_row[far] + 1 + odd) >> 2;
  const Byte* far_row = samples + clamp(y / 2 + 2 * (y & 1) - 1, height - 1) * width;
  if (job.layout == JPEG_440) return (3 * near_row[x] + far_row[x] + 1 + (y & 1)) >> 2;
  const int near_column = 3 * near_row[near] + far_row[near];
  const int far_column = 3 * near_row[far] + far_row[far];
  return (3 * near_column + far_column + 8 - odd) >> 4;
}

__device__ inline Pixel jpeg_pixel(const Job& job, int x, int y) {
  const int luma = job.source[y * job.stored_w + x];
  if (job.layout == JPEG_GREY) return {luma, luma, luma};
  const int u = jpeg_chroma(job, 0, x, y) - 128, v = jpeg_chroma(job, 1, x, y) - 128;
  return saturate(luma + ((116130 * u + 32768) >> 16),
                  luma + ((-22554 * u - 46802 * v + 32768) >> 16),
                  luma + ((91881 * v + 32768) >> 16));
}

template <bool IS_MAPPED>
__device__ inline Pixel cropped_pixel(const Job& job, int column, int row) {
  const int shown_x = job.crop_x + column, shown_y = job.crop_y + row;
  int x = job.orientation & TRANSPOSE ? shown_y : shown_x;
  int y = job.orientation & TRANSPOSE ? shown_x : shown_y;
  if (job.orientation & FLIP_X) x = job.stored_w - 1 - x;
  if (job.orientation & FLIP_Y) y = job.stored_h - 1 - y;
  if (IS_MAPPED) return mapped_pixel(job, x, y);
  if (job.layout == NV12) return video_pixel(job, x, y);
  if (job.layout == P010) return ten_bit_pixel(job, x, y);
  if (job.layout == YUV_422 || job.layout == YUV_420) return planar_pixel(job, x, y);
  if (job.layout != BGR) return jpeg_pixel(job, x, y);
  const Byte* bgr = job.source + 3 * ((long long)y * job.stored_w + x);
  return {bgr[0], bgr[1], bgr[2]};
}

// OpenCV finds the position in double, then goes on in float. Either type alone gives other weights.
// Columns drop the fraction at the edges; rows keep it and only clamp their indices.
__device__ inline Tap tap(int index, double step, int size, bool is_column) {
  const float position = (float)((index + 0.5) * step - 0.5);
  const int first = (int)floorf(position);
  const bool at_edge = first < 0 || first >= size - 1;
  const float fraction = is_column && at_edge ? 0.f : position - (float)first;
  return {clamp(first, size - 1), clamp(first + 1, size - 1),
          (int)rintf((1.f - fraction) * 2048.f), (int)rintf(fraction * 2048.f)};
}

__device__ inline bool is_on_a_pixel(const Tap& tap) { return tap.first_weight == 2048 && !tap.second_weight; }

__device__ inline int blend(const Tap& x, const Tap& y, int a, int b, int c, int d) {
  const int upper = (a * x.first_weight + b * x.second_weight) >> 4;
  const int lower = (c * x.first_weight + d * x.second_weight) >> 4;
  return ((upper * y.first_weight >> 16) + (lower * y.second_weight >> 16) + 2) >> 2;
}

template <bool IS_MAPPED>
__device__ inline Pixel resized_pixel(const Job& job, int column, int row) {
  if (job.crop_w == job.resized_w && job.crop_h == job.resized_h) return cropped_pixel<IS_MAPPED>(job, column, row);

  const Tap x = tap(column, job.step_x, job.crop_w, true), y = tap(row, job.step_y, job.crop_h, false);
  const Pixel a = cropped_pixel<IS_MAPPED>(job, x.first, y.first);
  if (is_on_a_pixel(x) && is_on_a_pixel(y)) return a;  // As all are from 1920 to 640.
  const Pixel b = cropped_pixel<IS_MAPPED>(job, x.second, y.first);
  const Pixel c = cropped_pixel<IS_MAPPED>(job, x.first, y.second);
  const Pixel d = cropped_pixel<IS_MAPPED>(job, x.second, y.second);
  return {blend(x, y, a.b, b.b, c.b, d.b), blend(x, y, a.g, b.g, c.g, d.g),
          blend(x, y, a.r, b.r, c.r, d.r)};
}

template <bool IS_MAPPED>
__device__ inline void draw_pixel(Job job) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x, area = job.resized_h * job.resized_w;
  if (at >= area || (int)blockIdx.z >= job.count) return;
  job.source += blockIdx.z * job.source_bytes;
  const Pixel pixel = resized_pixel<IS_MAPPED>(job, at % job.resized_w, at / job.resized_w);
  Byte* output = job.output + 3 * ((long long)blockIdx.z * area + at);
  output[0] = job.as_rgb ? pixel.r : pixel.b;
  output[1] = pixel.g;
  output[2] = job.as_rgb ? pixel.b : pixel.r;
}

#ifndef WITHOUT_DRAW_KERNELS
struct Argument { Job jobs[28]; };  // It may take 4 KiB. A row of the grid serves each job.

// The bounds keep the registers that 10 bits could use from slowing the other layouts.
extern "C" __global__ void __launch_bounds__(128, 8) draw(const Argument argument) {
  draw_pixel<false>(argument.jobs[blockIdx.y]);
}

// For the jobs that have a table. As a kernel of its own, it costs the others nothing.
extern "C" __global__ void __launch_bounds__(128, 4) draw_mapped(const Argument argument) {
  draw_pixel<true>(argument.jobs[blockIdx.y]);
}
#endif
