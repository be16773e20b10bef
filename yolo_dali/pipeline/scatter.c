// Copies frames that lie back to back into arrays of their own, with one handover of the interpreter lock for all.
#include <string.h>

#include "runtime/export.h"

EXPORT void scatter(void* const* targets, int count, const char* source, size_t size) {
  for (int index = 0; index < count; index++) memcpy(targets[index], source + (size_t)index * size, size);
}
