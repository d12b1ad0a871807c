#include "runtime/batch.h"

#include <algorithm>
#include <cstring>

namespace jaxops {
namespace {

// Small examples go together, to fill the vectors. Their copies of an operand stay in cache.
constexpr int64_t kGroupBytes = 1 << 17;

// One array of the batch, and the part of it that a group of examples is given.
class Member {
 public:
  Member(const Buffer& whole, const Buffer& batch, int batch_rank)
      : whole_(whole),
        batch_(batch),
        batch_rank_(batch_rank),
        example_bytes_(example_bytes(whole, batch_rank)),
        dims_(whole.dims + batch_rank - 1, whole.dims + whole.rank) {}

  static int64_t example_bytes(const Buffer& array, int batch_rank) {
    int64_t bytes = array.item_bytes();
    for (int axis = batch_rank; axis < array.rank; ++axis) {
      bytes = checked_product({bytes, array.dims[axis]});
    }
    return bytes;
  }

  Buffer of_examples(int64_t first, int64_t count) {
    dims_[0] = count;
    const bool is_in_place = count == 1 || !is_shared(whole_, batch_, batch_rank_);
    return {whole_.name,       is_in_place ? address(first) : copied(first, count),
            whole_.dtype,      dims_.data(),
            int(dims_.size()), whole_.is_known};
  }

  static bool is_shared(const Buffer& array, const Buffer& batch, int batch_rank) {
    return !std::equal(batch.dims, batch.dims + batch_rank, array.dims);
  }

 private:
  int64_t own_example(int64_t example) const {
    int64_t own = 0, stride = 1;
    for (int axis = batch_rank_ - 1; axis >= 0; example /= batch_.dims[axis--]) {
      own += example % batch_.dims[axis] % whole_.dims[axis] * stride;
      stride *= whole_.dims[axis];
    }
    return own;
  }
  char* address(int64_t example) const {
    return static_cast<char*>(whole_.data) + own_example(example) * example_bytes_;
  }
  char* copied(int64_t first, int64_t count) {
    if (int64_t(sources_.size()) < count) sources_.assign(count, nullptr);
    char* copies = copies_.reserve(count * example_bytes_ + 1);
    for (int64_t i = 0; example_bytes_ && i < count; ++i) {
      const char* source = address(first + i);
      if (std::exchange(sources_[i], source) != source) {
        std::memcpy(copies + i * example_bytes_, source, example_bytes_);
      }
    }
    return copies;
  }

  const Buffer &whole_, &batch_;
  const int batch_rank_;
  const int64_t example_bytes_;
  std::vector<int64_t> dims_;
  std::vector<const char*> sources_;  // of the copies, which the next group may use again
  Scratch<char> copies_;
};

void check_batch(const Buffer& array, const Buffer& batch, int64_t batch_rank, bool may_share) {
  if (array.rank < batch_rank) refuse(array.name, "has too few axes");
  for (int axis = 0; axis < batch_rank; ++axis) {
    if (array.dims[axis] != batch.dims[axis] && !(may_share && array.dims[axis] == 1)) {
      refuse(array.name, "does not broadcast to the batch");
    }
  }
}

}  // namespace

void run_on_batch(Kernel kernel, const Call& call, int64_t batch_rank) {
  if (batch_rank <= 0) return kernel(call);
  const Buffer& batch = call.results.front();
  int64_t largest = 1, own_bytes = 0;
  bool shares = false;
  for (const auto* arrays : {&call.results, &call.operands}) {
    for (const Buffer& array : *arrays) {
      check_batch(array, batch, batch_rank, arrays == &call.operands);
      const int64_t bytes = Member::example_bytes(array, batch_rank);
      largest = std::max(largest, bytes);
      if (Member::is_shared(array, batch, batch_rank)) {
        shares = true;
      } else {
        own_bytes += bytes;
      }
    }
  }
  if (!shares) return kernel(call);

  const int64_t examples = batch.leading(batch.rank - batch_rank);
  const int64_t group = std::max<int64_t>(1, kGroupBytes / largest);
  const auto run_groups = [&](int64_t first, int64_t last) {
    std::vector<Member> operands, results;
    for (const Buffer& array : call.operands) operands.emplace_back(array, batch, batch_rank);
    for (const Buffer& array : call.results) results.emplace_back(array, batch, batch_rank);
    Call part = call;
    for (int64_t begin = first * group; begin < last * group; begin += group) {
      const int64_t count = std::min(group, examples - begin);
      for (size_t i = 0; i < operands.size(); ++i) {
        part.operands[i] = operands[i].of_examples(begin, count);
      }
      for (size_t i = 0; i < results.size(); ++i) {
        part.results[i] = results[i].of_examples(begin, count);
      }
      kernel(part);
    }
  };
  Team(call.pool, kNoHazards)
      .run_ranges((examples + group - 1) / group, group * own_bytes / 8, run_groups);
}

}  // namespace jaxops
