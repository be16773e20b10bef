#pragma once

// Marks what Python calls.
#define EXPORT __attribute__((visibility("default")))
