// Runs the tasks of one kernel call on XLA's thread pool.
#pragma once

#include <cfenv>
#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/callback.h"
#include "runtime/scratch.h"

namespace jaxops {

// Floating-point status flags that mean that a result may be wrong.
constexpr int kNoHazards = 0;
constexpr int kOverflowHazards = FE_OVERFLOW | FE_INVALID;
constexpr int kRangeHazards = kOverflowHazards | FE_UNDERFLOW;

// About how many elements a task needs, to be worth waking a thread for.
constexpr int64_t kTaskElements = 1 << 16;

struct Pool {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;
};

// Which thread runs a task is left to chance, so no result may depend on it, nor on the number of
// threads: work whose split changes the rounding is split by shape alone.
class Team {
 public:
  Team(const Pool& pool, int hazards) : pool_(pool), hazards_(hazards) {}

  // Calls `task(i)` for each i below `count`, flushing subnormals to zero if this thread does.
  // Once a task has raised a hazard, all later ones are skipped. Rethrows what a task throws.
  void run(int64_t count, Callback<int64_t> task);

  // Calls `task(first, last)` on ranges that cover `count` items of about `cost` elements each.
  void run_ranges(int64_t count, int64_t cost, Callback<int64_t, int64_t> task);

  // As `run_ranges`, for a kernel that consists of these tasks alone. A hazard then skips none, and
  // the careful pass repeats only those that met one.
  void run_independent(int64_t count, int64_t cost, Callback<int64_t, int64_t> task);

  // The status flags that any task has raised.
  int raised() const { return raised_; }
  // The team that repeats the work which raised one of `hazards`.
  Team for_careful_pass(int hazards) const;
  int64_t threads() const { return pool_.threads; }

 private:
  void run_job(int64_t count, int hazards, int* raised_by_task, Callback<int64_t> task);

  const Pool& pool_;
  const int hazards_;
  int raised_ = 0;
  std::vector<int> raised_by_task_;  // of independent tasks
  std::vector<bool> is_repeated_;    // of the same; empty if all are
};

}  // namespace jaxops
