// Resizes boxes of many pictures to one size. Their number has no limit, so they lie in memory and not in the argument.

#define WITHOUT_DRAW_KERNELS  // They would only take time to compile.
#include "render.cu"

// Both are mirrored in cut_out.py.
struct Box { int picture, left, top, right, bottom; };
struct Argument {
  const Job* pictures;
  const Box* boxes;
  Byte* output;
  int count, rows, height, width;
};

// A row of the grid serves each box, and further layers those beyond its rows.
extern "C" __global__ void __launch_bounds__(128, 4) cut_out(const Argument argument) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x, area = argument.height * argument.width;
  const int index = blockIdx.z * argument.rows + blockIdx.y;
  if (at >= area || index >= argument.count) return;

  const Box box = argument.boxes[index];
  Job job = argument.pictures[box.picture];
  job.crop_x = box.left, job.crop_w = box.right - box.left, job.resized_w = argument.width;
  job.crop_y = box.top, job.crop_h = box.bottom - box.top, job.resized_h = argument.height;
  job.step_x = 1.0 / ((double)job.resized_w / job.crop_w);
  job.step_y = 1.0 / ((double)job.resized_h / job.crop_h);

  const int column = at % argument.width, row = at / argument.width;
  const Pixel pixel = job.table ? resized_pixel<true>(job, column, row) : resized_pixel<false>(job, column, row);
  Byte* red = argument.output + 3LL * area * index + at;
  red[0] = pixel.r, red[area] = pixel.g, red[2LL * area] = pixel.b;
}
