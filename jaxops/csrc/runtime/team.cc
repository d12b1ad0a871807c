#include "runtime/team.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace jaxops {
namespace {

// Gives a thread clear status flags and flushes subnormals to zero, then restores its own.
class FloatEnvironment {
 public:
#ifdef __x86_64__
  FloatEnvironment() : saved_(_mm_getcsr()) {
    constexpr unsigned kSubnormalInputsAreZero = 0x40;
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | kSubnormalInputsAreZero);
  }
  ~FloatEnvironment() { _mm_setcsr(saved_); }
  static void finish_stores() { _mm_sfence(); }  // those that went past the caches
  static bool raised(int flags) { return _mm_getcsr() & flags; }

 private:
  unsigned saved_;
#else
  FloatEnvironment() {
    std::feholdexcept(&saved_);
#ifdef __aarch64__
    constexpr uint64_t kFlushToZero = 1 << 24;
    asm volatile("msr fpcr, %0" : : "r"(kFlushToZero));
#endif
  }
  ~FloatEnvironment() { std::fesetenv(&saved_); }
  static void finish_stores() {}
  static bool raised(int flags) { return std::fetestexcept(flags); }

 private:
  std::fenv_t saved_;
#endif
};

// Shared with the helpers, one of which may start only after the call has returned.
struct Job {
  Job(int64_t count, int hazards, const std::function<void(int64_t)>& task)
      : count(count), hazards(hazards), task(task) {}

  void work() {
    const FloatEnvironment environment;
    for (int64_t i; (i = next++) < count;) {
      if (!abandoned) attempt(i);
      FloatEnvironment::finish_stores();
      if (++finished == count) {
        const std::lock_guard lock(mutex);
        all_finished.notify_one();
      }
    }
  }

  void attempt(int64_t i) {
    try {
      task(i);
      if (FloatEnvironment::raised(hazards)) abandoned = true;
      if (FloatEnvironment::raised(FE_UNDERFLOW)) underflowed = true;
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
  const std::function<void(int64_t)>& task;
  std::atomic<int64_t> next{0}, finished{0};
  std::atomic<bool> abandoned{false}, underflowed{false};
  std::exception_ptr failure;
  std::mutex mutex;
  std::condition_variable all_finished;
};

}  // namespace

void Team::run(int64_t count, const std::function<void(int64_t)>& task) {
  if (met_hazard_ || count <= 0) return;
  const auto job = std::make_shared<Job>(count, hazards_, task);
  try {
    for (int64_t helper = 1; helper < std::min(count, pool_.threads); ++helper) {
      pool_.schedule([job] { job->work(); });
    }
  } catch (const std::bad_alloc&) {
    // Helpers that have started hold `task`, so the job must still be seen through.
  }
  // The caller takes tasks too, so a busy pool cannot deadlock.
  job->work();
  job->wait();
  if (job->failure) std::rethrow_exception(job->failure);
  met_hazard_ = job->abandoned;
  met_underflow_ |= job->underflowed;
}

void Team::run_ranges(int64_t count, int64_t cost,
                      const std::function<void(int64_t, int64_t)>& task) {
  const int64_t size = std::max<int64_t>(1, kTaskElements / std::max<int64_t>(1, cost));
  run((count + size - 1) / size,
      [&](int64_t i) { task(i * size, std::min(count, (i + 1) * size)); });
}

}  // namespace jaxops
