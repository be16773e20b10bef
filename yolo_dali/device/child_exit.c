// DALI's destructors call CUDA at exit. In a forked child those calls fail, and the exception aborts the child before
// its output is flushed. This passes over just such a destructor: every other exit handler still runs.
#define _GNU_SOURCE
#include <stdlib.h>

#include "runtime/export.h"

typedef void (*Handler)(void);

static int exit_status;

// Called again from a handler, glibc's exit() goes on with the next one.
static void resume_exit(void) { exit(exit_status); }

static void begin_exit(int status, void* set_terminate) {
  exit_status = status;
  ((Handler (*)(Handler))set_terminate)(resume_exit);
}

// Call it in the child, with the address of std::set_terminate.
EXPORT void survive_inherited_destructors(void* set_terminate) { on_exit(begin_exit, set_terminate); }
