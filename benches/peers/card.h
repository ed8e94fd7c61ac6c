// The stand-in card: its size, and what has been taken of it.
#pragma once
#include <stdint.h>

struct card {
  uint64_t capacity, used, peak;
};

#ifdef __cplusplus
extern "C" struct card card;
#else
extern struct card card;
#endif
