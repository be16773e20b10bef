// Writes many small files at one go. From Python, each would wait three times for the interpreter lock.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <unistd.h>

#include "runtime/export.h"

static int write_file(const char* path, const char* data, int64_t size) {
  const int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (file < 0) return errno;
  int error = 0;
  while (size && !error) {
    const ssize_t written = write(file, data, (size_t)size);
    if (written >= 0) data += written, size -= written;
    if (written < 0 && errno != EINTR) error = errno;
  }
  if (close(file) && !error) error = errno;
  if (error) unlink(path);
  return error;
}

// Returns how many files it has written. A file that fails is removed, and sets `error`.
EXPORT int write_files(const char* const* paths, const char* const* contents, const int64_t* sizes, int count,
                       int* error) {
  int index = 0;
  while (index < count && !(*error = write_file(paths[index], contents[index], sizes[index]))) index++;
  return index;
}
