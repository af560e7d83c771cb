#include "dlpack_runner.hpp"

#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include "faltung/error.hpp"
#include "huge_pages.hpp"
#include "interpreter.hpp"
#include "problem/shape.hpp"

namespace faltung::python {

namespace nb = nanobind;
using nb::dlpack::dltensor;

/// DLPackExchangeAPI of DLPack 1.3. A function that fails leaves a Python exception.
struct DlpackRunner::Table {
  std::uint32_t major;
  std::uint32_t minor;
  const Table* older;
  void (*allocate)();
  void (*export_owned)();
  void (*import_owned)();
  int (*view)(void* object, dltensor*);
  int (*current_stream)(int device_type, int device_index, void** stream);
};

namespace {

using Words = std::vector<std::int64_t>;

constexpr std::size_t kUsualWords = 128;
/// Anything less may not hold a whole huge page.
constexpr std::int64_t kHugePagesFrom = 4 << 20;

void* address_of(const dltensor& tensor) {
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(tensor.data) +
                                 tensor.byte_offset);
}

bool is_on_cpu(const dltensor& tensor) {
  return tensor.device.device_type == nb::device::cpu::value ||
         tensor.device.device_type == nb::device::cuda_host::value;
}

std::int64_t bytes_of(const dltensor& tensor) {
  return std::accumulate(tensor.shape, tensor.shape + tensor.ndim,
                         std::int64_t{tensor.dtype.bits / 8}, std::multiplies());
}

/// Each list's length goes before its items, so that no item can pass for the next list's.
void append(nb::handle options, Words& words) {
  const auto append_all = [&](const auto& items) {
    words.push_back(static_cast<std::int64_t>(items.size()));
    for (const nb::handle item : items) append(item, words);
  };
  if (nb::isinstance<nb::list>(options)) {
    append_all(nb::borrow<nb::list>(options));
  } else if (nb::isinstance<nb::tuple>(options)) {
    append_all(nb::borrow<nb::tuple>(options));
  } else {
    words.push_back(nb::cast<std::int64_t>(options));
  }
}

}  // namespace

DlpackRunner::DlpackRunner(const nb::capsule& api)
    : table_(static_cast<const Table*>(api.data("dlpack_exchange_api"))) {
  while (table_ != nullptr && table_->major != 1) table_ = table_->older;
  if (table_ == nullptr || table_->view == nullptr) {
    throw Error("the framework does not offer version 1 of DLPack's exchange functions");
  }
}

dltensor DlpackRunner::read(nb::handle tensor) const {
  dltensor view;
  if (table_->view(tensor.ptr(), &view) != 0) throw nb::python_error();
  return view;
}

nb::bytes DlpackRunner::signature(const nb::tuple& tensors, nb::handle options) const {
  Words words;
  words.reserve(kUsualWords);
  for (const nb::handle tensor : tensors) {
    if (tensor.is_none()) {
      words.push_back(-1);
      continue;
    }
    const dltensor view = read(tensor);
    words.insert(words.end(), {view.ndim, view.dtype.code, view.dtype.bits, view.device.device_type,
                               view.device.device_id, alignment_of(address_of(view))});
    words.insert(words.end(), view.shape, view.shape + view.ndim);
    words.insert(words.end(), view.strides, view.strides + view.ndim);
  }
  append(options, words);
  return nb::bytes(words.data(), words.size() * sizeof(std::int64_t));
}

void DlpackRunner::run(const Call& call, const nb::tuple& inputs, const nb::list& fresh,
                       int threads) const {
  Context context{.threads = threads};
  const dltensor x = read(inputs[0]);
  if (!is_on_cpu(x) &&
      table_->current_stream(x.device.device_type, x.device.device_id, &context.stream) != 0) {
    throw nb::python_error();
  }
  std::vector<void*> addresses;
  addresses.reserve(inputs.size() + fresh.size());
  for (const nb::handle input : inputs) {
    if (!input.is_none()) addresses.push_back(address_of(read(input)));
  }
  for (const nb::handle tensor : fresh) {
    if (tensor.is_none()) continue;
    const dltensor view = read(tensor);
    addresses.push_back(address_of(view));
    if (is_on_cpu(view) && bytes_of(view) >= kHugePagesFrom) {
      prefer_huge_pages(reinterpret_cast<std::intptr_t>(addresses.back()), bytes_of(view));
    }
  }
  std::span<std::byte> workspace;
  if (call.workspace_size() > 0) {
    workspace = {static_cast<std::byte*>(addresses.back()), call.workspace_size()};
    addresses.pop_back();
  }
  without_gil([&] { call.run(addresses, workspace, context); });
}

}  // namespace faltung::python
