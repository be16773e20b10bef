// Non-maximum suppression for the images whose outcome no rounding can change.
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "runtime/export.h"

// torchvision works in float, fused or not as its compiler chose. That moves an overlap by under a millionth.
static const double MARGIN = 1e-5;

typedef struct {
  float left, top, right, bottom;
} Box;

static double area(const Box* box) { return ((double)box->right - box->left) * ((double)box->bottom - box->top); }

static double shared(float low, float high, float other_low, float other_high) {
  return (double)(high < other_high ? high : other_high) - (low > other_low ? low : other_low);
}

// Returns how many boxes it keeps, or -1 if rounding could change that.
static int64_t suppress_image(const Box* boxes, const int64_t* order, int64_t count, double limit, int64_t most,
                              int64_t* kept) {
  int64_t kept_count = 0;
  for (int64_t index = 0; index < count && kept_count < most; index++) {
    const Box* box = &boxes[order[index]];
    if (!(fabs(area(box)) < 1e30)) return -1;
    bool is_covered = false, is_close = false;
    for (int64_t better = 0; better < kept_count && !is_covered; better++) {
      const Box* other = &boxes[kept[better]];
      const double width = shared(box->left, box->right, other->left, other->right);
      const double height = shared(box->top, box->bottom, other->top, other->bottom);
      if (width <= 0 || height <= 0) continue;
      const double overlap = width * height / (area(box) + area(other) - width * height);
      is_covered = overlap > limit + MARGIN, is_close |= overlap > limit - MARGIN;
    }
    if (is_close && !is_covered) return -1;
    if (!is_covered) kept[kept_count++] = order[index];
  }
  return kept_count;
}

// `order` lists each image's boxes, the best first. Those that are kept go to the same stretch of `kept`, and their
// number replaces the image's count.
EXPORT void suppress(const Box* boxes, const int64_t* order, int64_t* counts, int images, double limit, int64_t most,
                     int64_t* kept) {
  for (int64_t image = 0, start = 0; image < images; image++) {
    const int64_t count = counts[image];
    counts[image] = suppress_image(boxes, order + start, count, limit, most, kept + start);
    start += count;
  }
}
