// Runs the tasks of one kernel call on XLA's thread pool.
#pragma once

#include <cfenv>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <type_traits>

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

  // Calls `task(i)` for each i below `count`, with subnormals flushed to zero.
  // Once a task has raised a hazard, all later ones are skipped. Rethrows what a task throws.
  void run(int64_t count, const std::function<void(int64_t)>& task);

  // Calls `task(first, last)` on ranges that cover `count` items of about `cost` elements each.
  void run_ranges(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& task);

  bool met_hazard() const { return met_hazard_; }
  bool met_underflow() const { return met_underflow_; }
  int64_t threads() const { return pool_.threads; }

 private:
  const Pool& pool_;
  const int hazards_;
  bool met_hazard_ = false, met_underflow_ = false;
};

// Uninitialised working memory, aligned to a cache line.
template <class T>
class Scratch {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  explicit Scratch(int64_t size = 0) { reserve(size); }

  // Makes room for `size` items. The old ones are lost if it must grow.
  T* reserve(int64_t size) {
    if (size > capacity_) {
      size_t bytes;
      if (__builtin_mul_overflow(size, sizeof(T), &bytes)) throw std::bad_alloc();
      items_.reset(static_cast<T*>(::operator new(bytes, kAlignment)));
      capacity_ = size;
    }
    return data();
  }
  T* data() const { return items_.get(); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* items) const { ::operator delete(items, kAlignment); }
  };
  std::unique_ptr<T, Free> items_;
  int64_t capacity_ = 0;
};

}  // namespace jaxops
