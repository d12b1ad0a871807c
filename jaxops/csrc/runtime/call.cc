#include "runtime/call.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace jaxops {
namespace {

template <class Item>
const Item* find(const std::vector<Item>& items, std::string_view name) {
  const auto found = std::find_if(items.begin(), items.end(),
                                  [name](const Item& item) { return item.name == name; });
  return found == items.end() ? nullptr : &*found;
}

template <class Item>
const Item& require(const std::vector<Item>& items, std::string_view name) {
  const Item* item = find(items, name);
  if (!item) refuse(name, "is missing");
  return *item;
}

}  // namespace

void refuse(std::string_view subject, std::string_view fault) {
  throw std::invalid_argument(std::string(subject).append(" ").append(fault));
}

int64_t Buffer::dim(int trailing) const {
  if (trailing >= rank) refuse(name, "has too few axes");
  return dims[rank - 1 - trailing];
}

int64_t Buffer::leading(int trailing) const {
  int64_t product = 1;
  for (int axis = 0; axis < rank - trailing; ++axis) {
    product = checked_product({product, dims[axis]});
  }
  return product;
}

std::vector<int64_t> Buffer::shared_examples(int trailing, const Buffer& batched,
                                             int batched_trailing) const {
  if (rank - trailing != batched.rank - batched_trailing) refuse(name, "has the wrong rank");
  std::vector<int64_t> examples{0};
  for (int axis = 0; axis < rank - trailing; ++axis) {
    const int64_t own = dims[axis], size = batched.dims[axis];
    if (own != 1 && own != size) refuse(name, "does not broadcast to the batch");
    std::vector<int64_t> finer;
    finer.reserve(checked_product({int64_t(examples.size()), size}));
    for (const int64_t outer : examples) {
      for (int64_t i = 0; i < size; ++i) finer.push_back(own == 1 ? outer : outer * own + i);
    }
    examples = std::move(finer);
  }
  return examples;
}

bool Call::has_operand(std::string_view name) const { return find(operands, name); }
const Buffer& Call::operand(std::string_view name) const { return require(operands, name); }
const Buffer& Call::result(std::string_view name) const { return require(results, name); }

template <class T>
T Call::option(std::string_view name) const {
  const T* value = std::get_if<T>(&require(options, name).value);
  if (!value) refuse(name, "has the wrong type");
  return *value;
}
template bool Call::option(std::string_view) const;
template int64_t Call::option(std::string_view) const;
template double Call::option(std::string_view) const;

}  // namespace jaxops
