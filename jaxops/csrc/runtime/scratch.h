// The kernels' working memory. It comes from the heap, where XLA does not count it.
#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <type_traits>

namespace jaxops {

// Memory that is aligned to a cache line, and counted.
void* allocate(size_t bytes);
struct Release {
  void operator()(void* memory) const;
  size_t bytes = 0;
};

// The most that has been held at once since this was last called.
int64_t take_peak_bytes();

// An array that is not initialised.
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
      items_ = Items(static_cast<T*>(allocate(bytes)), Release{bytes});
      capacity_ = size;
    }
    return data();
  }
  T* data() const { return items_.get(); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  using Items = std::unique_ptr<T, Release>;

  Items items_;
  int64_t capacity_ = 0;
};

}  // namespace jaxops
