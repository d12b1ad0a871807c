#include "runtime/team.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#include "simd/arithmetic.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace jaxops {
namespace {

// Gives a thread clear status flags and a way with subnormals, then restores its own. XLA has set
// that way on the thread that calls a kernel, from `jax_cpu_flush_subnormals`.
class FloatEnvironment {
 public:
#ifdef __x86_64__
  static uint64_t flushing_bits() {
    constexpr unsigned kSubnormalInputsAreZero = 0x40;
    return _mm_getcsr() & (_MM_FLUSH_ZERO_ON | kSubnormalInputsAreZero);
  }
  explicit FloatEnvironment(uint64_t flushing) : saved_(_mm_getcsr()) {
    _mm_setcsr(_MM_MASK_MASK | flushing);
  }
  ~FloatEnvironment() { _mm_setcsr(saved_); }
  static void finish_stores() { _mm_sfence(); }  // those that went past the caches
  static int take_flags() {
    const unsigned status = _mm_getcsr();
    if (status & kRangeHazards) _mm_setcsr(status & ~kRangeHazards);
    return status & kRangeHazards;
  }

 private:
  unsigned saved_;
#else
  static uint64_t flushing_bits() {
    constexpr uint64_t kFlushToZero = 1 << 24;
    uint64_t control = 0;
#ifdef __aarch64__
    asm volatile("mrs %0, fpcr" : "=r"(control));
#endif
    return control & kFlushToZero;
  }
  explicit FloatEnvironment([[maybe_unused]] uint64_t flushing) {
    std::feholdexcept(&saved_);
#ifdef __aarch64__
    asm volatile("msr fpcr, %0" : : "r"(flushing));
#endif
  }
  ~FloatEnvironment() { std::fesetenv(&saved_); }
  static void finish_stores() {}
  static int take_flags() {
    const int flags = std::fetestexcept(kRangeHazards);
    std::feclearexcept(flags);
    return flags;
  }

 private:
  std::fenv_t saved_;
#endif
};

// Shared with the helpers, one of which may start only after the call has returned.
struct Job {
  Job(int64_t count, int64_t workers, int hazards, int* raised_by_task, Callback<int64_t> task)
      : count(count),
        hazards(hazards),
        raised_by_task(raised_by_task),
        task(task),
        taken(workers) {}

  // Each worker has a run of neighbouring tasks, and then helps with the others'. So it reads
  // memory in order, and a second pass finds in its cache what the first one left there.
  void work(int64_t worker) {
    const FloatEnvironment environment(flushing);
    const int64_t workers = taken.size();
    for (int64_t turn = 0; turn < workers; ++turn) {
      const int64_t owner = (worker + turn) % workers;
      const int64_t first = count * owner / workers, last = count * (owner + 1) / workers;
      for (int64_t i; (i = first + taken[owner]++) < last;) {
        if (!abandoned) attempt(i);
        FloatEnvironment::finish_stores();
        if (++finished == count) {
          const std::lock_guard lock(mutex);
          all_finished.notify_one();
        }
      }
    }
  }

  void attempt(int64_t i) {
    try {
      task(i);
      const int flags = FloatEnvironment::take_flags();
      raised |= flags;
      if (raised_by_task) raised_by_task[i] = flags;
      if (flags & hazards) abandoned = true;
    } catch (...) {
      const std::lock_guard lock(mutex);
      failure = std::current_exception();
      abandoned = true;
    }
  }

  void wait() {
    // The last tasks are short, and usually end sooner than a sleeping thread could be woken.
    for (int spins = 0; spins < 200 && finished < count; ++spins) std::this_thread::yield();
    std::unique_lock lock(mutex);
    all_finished.wait(lock, [this] { return finished == count; });
  }

  const int64_t count;
  const int hazards;
  const uint64_t flushing = FloatEnvironment::flushing_bits();
  int* const raised_by_task;
  const Callback<int64_t> task;
  std::vector<std::atomic<int64_t>> taken;  // of each worker's run
  std::atomic<int64_t> finished{0};
  std::atomic<bool> abandoned{false};
  std::atomic<int> raised{0};
  std::exception_ptr failure;
  std::mutex mutex;
  std::condition_variable all_finished;
};

int64_t range_size(int64_t cost) {
  return std::max<int64_t>(1, kTaskElements / std::max<int64_t>(1, cost));
}

}  // namespace

void Team::run(int64_t count, Callback<int64_t> task) {
  if (!(raised_ & hazards_)) run_job(count, hazards_, nullptr, task);
}

void Team::run_job(int64_t count, int hazards, int* raised_by_task, Callback<int64_t> task) {
  if (count <= 0) return;
  const int64_t workers = std::clamp<int64_t>(pool_.threads, 1, count);
  const auto job = std::make_shared<Job>(count, workers, hazards, raised_by_task, task);
  try {
    for (int64_t helper = 1; helper < workers; ++helper) {
      pool_.schedule([job, helper] { job->work(helper); });
    }
  } catch (const std::bad_alloc&) {
    // Helpers that have started hold `task`, so the job must still be seen through.
  }
  // The caller takes tasks too, so a busy pool cannot deadlock.
  job->work(0);
  job->wait();
  if (job->failure) std::rethrow_exception(job->failure);
  raised_ |= job->raised;
}

void Team::run_ranges(int64_t count, int64_t cost, Callback<int64_t, int64_t> task) {
  const int64_t size = range_size(cost);
  run(ceil_div(count, size), [&](int64_t i) { task(i * size, std::min(count, (i + 1) * size)); });
}

void Team::run_independent(int64_t count, int64_t cost, Callback<int64_t, int64_t> task) {
  const int64_t size = range_size(cost);
  raised_by_task_.assign(ceil_div(count, size), 0);
  run_job(raised_by_task_.size(), kNoHazards, raised_by_task_.data(), [&](int64_t i) {
    if (is_repeated_.empty() || is_repeated_.at(i)) task(i * size, std::min(count, (i + 1) * size));
  });
}

Team Team::for_careful_pass(int hazards) const {
  Team careful(pool_, kNoHazards);
  for (const int flags : raised_by_task_) careful.is_repeated_.push_back(flags & hazards);
  return careful;
}

}  // namespace jaxops
