// Lists what some Python dicts hold. In Python, that would touch every object, and cost as much as a small model.
#include <stdint.h>

#include "runtime/export.h"

// PyDict_Next, which is part of Python's stable ABI. The caller holds the interpreter lock.
typedef int (*NextEntry)(void* dict, intptr_t* position, void** key, void** value);

// Writes each entry's key and value, as addresses. Returns how many it has written, or -1 if they do not fit.
EXPORT int64_t list_entries(NextEntry next, void* const* dicts, int64_t count, void** addresses, int64_t room) {
  int64_t written = 0;
  for (int64_t index = 0; index < count; index++) {
    void *key, *value;
    for (intptr_t position = 0; next(dicts[index], &position, &key, &value);) {
      if (written + 2 > room) return -1;
      addresses[written++] = key;
      addresses[written++] = value;
    }
  }
  return written;
}
