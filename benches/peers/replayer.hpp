// Replays the trace on standard input through a `Peer`, as `tallow replay` does through tallow.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <iostream>
#include <map>
#include <optional>
#include <sstream>
#include <vector>

#include "card.h"

constexpr uint64_t ROOMY = 1ull << 40, STEP = 2ull << 20, OPERATIONS_PER_SAMPLE = 100000;

inline cudaStream_t stream_handle(unsigned stream) { return (cudaStream_t)(stream * 0x1000ull); }

struct Operation {
  bool is_allocation;
  unsigned slot, stream, allocating_stream;
  uint64_t bytes;
};

struct Trace {
  // `clean_up` frees what is live at the end.
  std::vector<Operation> operations, clean_up;
  unsigned slots = 0;
  uint64_t peak_live = 0;

  explicit Trace(std::istream& input) {
    std::map<uint64_t, Operation> live;
    std::vector<unsigned> spare_slots;
    uint64_t live_bytes = 0;
    for (std::string row; std::getline(input, row);) {
      bool is_allocation = row.starts_with("a,");
      if (!is_allocation && !row.starts_with("f,")) continue;
      std::replace(row.begin(), row.end(), ',', ' ');
      std::istringstream fields(row.substr(2));
      uint64_t id;
      Operation operation{is_allocation};
      fields >> id;
      if (is_allocation) {
        fields >> operation.bytes >> operation.stream;
        operation.allocating_stream = operation.stream;
        if (spare_slots.empty()) spare_slots.push_back(slots++);
        operation.slot = spare_slots.back();
        spare_slots.pop_back();
        peak_live = std::max(peak_live, live_bytes += operation.bytes);
        (live[id] = operation).is_allocation = false;
      } else {
        operation = live.at(id);
        fields >> operation.stream;
        live.erase(id);
        spare_slots.push_back(operation.slot);
        live_bytes -= operation.bytes;
      }
      operations.push_back(operation);
    }
    for (auto& [id, operation] : live) clean_up.push_back(operation);
  }
};

struct Result {
  uint64_t peak_reserved;
  double ns_per_op;
};

inline double thread_nanoseconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

// One cold pass and then, if timed, the best of five warm samples.
template <class Peer>
Result play(const Trace& trace, const std::string& mode, bool is_timed) {
  Peer peer(mode);
  std::vector<void*> blocks(trace.slots);
  auto pass = [&](const std::vector<Operation>& operations) {
    double start = thread_nanoseconds();
    for (auto& operation : operations) {
      if (operation.is_allocation) blocks[operation.slot] = peer.allocate(operation);
      else peer.free(blocks[operation.slot], operation);
    }
    return thread_nanoseconds() - start;
  };
  pass(trace.operations);
  Result result{card.peak, 1e18};
  uint64_t passes = std::max<uint64_t>(1, OPERATIONS_PER_SAMPLE / trace.operations.size());
  for (int sample = 0; is_timed && sample < 5; sample++) {
    double elapsed = 0;
    for (uint64_t count = 0; count < passes; count++) {
      pass(trace.clean_up);
      elapsed += pass(trace.operations);
    }
    result.ns_per_op = std::min(result.ns_per_op, elapsed / (passes * trace.operations.size()));
  }
  return result;
}

// In a child, since PyTorch's allocator cannot be started twice. Nothing if the trace does not fit.
template <class Peer>
std::optional<Result> play_afresh(const Trace& trace, const std::string& mode, uint64_t capacity, bool is_timed) {
  int ends[2], status;
  if (pipe(ends)) abort();
  Result result;
  if (!fork()) {
    card.capacity = capacity;
    try {
      result = play<Peer>(trace, mode, is_timed);
    } catch (const typename Peer::OutOfMemory&) {
      _exit(0);
    }
    _exit(write(ends[1], &result, sizeof result) < 0);
  }
  close(ends[1]);
  bool fits = read(ends[0], &result, sizeof result) == sizeof result;
  close(ends[0]);
  if (wait(&status) < 0 || status) exit(1);
  return fits ? std::optional(result) : std::nullopt;
}

template <class Peer>
int replay(const std::string& mode) {
  Trace trace(std::cin);
  Result roomy = play_afresh<Peer>(trace, mode, ROOMY, true).value();
  bool takes_whole_card = roomy.peak_reserved == ROOMY;

  auto fits = [&](uint64_t steps) { return play_afresh<Peer>(trace, mode, steps * STEP, false).has_value(); };
  uint64_t too_small = (trace.peak_live - 1) / STEP;
  uint64_t enough = takes_whole_card ? 2 * (too_small + 1) : roomy.peak_reserved / STEP;
  while (!fits(enough)) enough *= 2;
  while (enough - too_small > 1) {
    uint64_t middle = (too_small + enough) / 2;
    (fits(middle) ? enough : too_small) = middle;
  }
  // A pool that takes its whole size at once is given the best size, with hindsight.
  uint64_t reserved = takes_whole_card ? enough * STEP : roomy.peak_reserved;
  printf("{\"peak_live\":%lu,\"peak_reserved\":%lu,\"min_capacity\":%lu,\"ns_per_op\":%.1f}\n", trace.peak_live,
         reserved, enough * STEP, roomy.ns_per_op);
  return 0;
}
