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
  if (found == items.end()) return nullptr;
  if (found->is_known && !*found->is_known) *found->is_known = true;
  return &*found;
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

int64_t Buffer::item_bytes() const {
  if (dtype == Dtype::kOther) refuse(name, "has the wrong dtype");
  if (dtype == Dtype::kComplex64 || dtype == Dtype::kComplex128) {
    return dtype == Dtype::kComplex64 ? 8 : 16;
  }
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kByte ? 1 : is_half() ? 2 : 4;
}

bool Call::has_array_of(Dtype dtype) const {
  const auto has_dtype = [dtype](const Buffer& array) { return array.dtype == dtype; };
  return std::any_of(operands.begin(), operands.end(), has_dtype) ||
         std::any_of(results.begin(), results.end(), has_dtype);
}

bool Call::has_operand(std::string_view name) const { return find(operands, name); }
bool Call::has_result(std::string_view name) const { return find(results, name); }
bool Call::has_option(std::string_view name) const { return find(options, name); }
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
