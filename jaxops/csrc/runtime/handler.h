// Turns what XLA passes into a Call. One FFI handler serves every kernel of a library, and finds it
// by name. Each library includes this once, and binds `handle` to its platform.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>

#include "runtime/call.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jaxops {
namespace {

std::map<std::string_view, Kernel>& registry() {
  static std::map<std::string_view, Kernel> kernels;
  return kernels;
}

Dtype dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::F32:
      return Dtype::kFloat32;
    case ffi::F64:
      return Dtype::kFloat64;
    case ffi::BF16:
      return Dtype::kBfloat16;
    case ffi::F16:
      return Dtype::kFloat16;
    case ffi::C64:
      return Dtype::kComplex64;
    case ffi::C128:
      return Dtype::kComplex128;
    case ffi::S32:
      return Dtype::kInt32;
    case ffi::PRED:
    case ffi::U8:
      return Dtype::kByte;
    default:
      return Dtype::kOther;
  }
}

// Takes its name from the start of `names`, in which a space follows each.
Buffer describe(const ffi::AnyBuffer& buffer, std::string_view& names) {
  const size_t end = names.find(' ');
  if (end == names.npos) refuse("an array", "has no name");
  const std::string_view name = names.substr(0, end);
  names.remove_prefix(end + 1);
  const auto dims = buffer.dimensions();
  return {name, buffer.untyped_data(), dtype_of(buffer.element_type()), dims.begin(),
          int(dims.size())};
}

template <class T>
T checked(ffi::ErrorOr<T> decoded) {
  if (!decoded.has_value()) throw std::invalid_argument(decoded.error().message());
  return *decoded;
}

using Dims = std::vector<std::array<int64_t, 3>>;

// XLA splits only leading axes over devices. So the arrays of a partitioned call have the axes
// (outer..., inner..., length), though they lie in memory as (outer, length, inner). This gives
// them that shape, with a length of 1 for an array that has none.
Dims merge_axes(Call& call, int64_t batch_rank, int64_t inner_rank) {
  Dims merged;
  merged.reserve(call.operands.size() + call.results.size());
  for (auto* arrays : {&call.operands, &call.results}) {
    for (Buffer& array : *arrays) {
      if (inner_rank > batch_rank || array.rank < batch_rank)
        refuse(array.name, "has too few axes");
      auto& dims = merged.emplace_back(std::array<int64_t, 3>{1, 1, 1});
      for (int axis = 0; axis < array.rank; ++axis) {
        int64_t& size = dims[axis < batch_rank - inner_rank ? 0 : axis < batch_rank ? 2 : 1];
        size = checked_product({size, array.dims[axis]});
      }
      array.dims = dims.data(), array.rank = dims.size();
    }
  }
  return merged;
}

// Calls `run()`, and refuses what the kernel did not ask for: another version may have meant
// something by it. Beside an empty array, a kernel may have had no cause to ask.
template <class Run>
void refusing_unknown_names(Call& call, Run run) {
  const auto for_each_name = [&](auto visit) {
    for (Buffer& array : call.operands) visit(array);
    for (Buffer& array : call.results) visit(array);
    for (Option& option : call.options) visit(option);
  };
  std::vector<std::atomic<bool>> flags(call.operands.size() + call.results.size() +
                                       call.options.size());
  IsKnown next = flags.data();
  for_each_name([&](auto& named) { named.is_known = next++; });
  run();
  const auto is_empty = [](const Buffer& array) { return array.leading(0) == 0; };
  if (std::any_of(call.operands.begin(), call.operands.end(), is_empty)) return;
  for_each_name([](const auto& named) {
    if (!*named.is_known) refuse(named.name, "is not known to this kernel");
  });
}

// `Platform::run(kernel, call, batch_rank, context)` is given what XLA has for that platform.
template <class Platform>
ffi::Error handle(typename Platform::Context context, ffi::RemainingArgs args,
                  ffi::RemainingRets rets, std::string_view name, std::string_view operand_names,
                  std::string_view result_names, int64_t batch_rank, int64_t inner_rank,
                  ffi::Dictionary options) {
  const auto failure = [name](ffi::ErrorCode code, const char* cause) {
    return ffi::Error(code, "jaxops_" + std::string(name) + ": " + cause);
  };
  try {
    Call call;
    for (const std::string_view option : options) {
      call.options.push_back({option, checked(options.get<decltype(Option::value)>(option))});
    }
    for (size_t i = 0; i < args.size(); ++i) {
      call.operands.push_back(describe(checked(args.get<ffi::AnyBuffer>(i)), operand_names));
    }
    bool has_work = false;
    for (size_t i = 0; i < rets.size(); ++i) {
      call.results.push_back(describe(*checked(rets.get<ffi::AnyBuffer>(i)), result_names));
      has_work |= call.results.back().leading(0) > 0;
    }
    const auto merged_dims = inner_rank < 0 ? Dims() : merge_axes(call, batch_rank, inner_rank);
    if (!has_work) return ffi::Error::Success();
    refusing_unknown_names(call, [&] {
      Platform::run(registry().at(name), call, inner_rank < 0 ? batch_rank : 0, context);
    });
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return failure(ffi::ErrorCode::kResourceExhausted, "out of memory");
  } catch (const std::runtime_error& error) {
    return failure(ffi::ErrorCode::kInternal, error.what());
  } catch (const std::exception& error) {
    return failure(ffi::ErrorCode::kInvalidArgument, error.what());
  }
}

// The arguments of `handle`.
template <class Platform>
auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<typename Platform::Requested>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("kernel")
      .template Attr<std::string_view>("operands")
      .template Attr<std::string_view>("results")
      .template Attr<int64_t>("batch_rank")
      .template Attr<int64_t>("inner_rank")
      .template Attr<ffi::Dictionary>("options");
}

}  // namespace

Registration::Registration(std::initializer_list<std::pair<const char*, Kernel>> kernels) {
  registry().insert(kernels.begin(), kernels.end());
}

}  // namespace jaxops

// The kernels' names, with a space after each.
extern "C" [[gnu::visibility("default")]] const char* jaxops_kernel_names() {
  static const std::string names = [] {
    std::string joined;
    for (const auto& [name, kernel] : jaxops::registry()) joined.append(name).append(" ");
    return joined;
  }();
  return names.c_str();
}
