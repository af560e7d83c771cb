// A host for the Metal backend whose methods are those of a Python object.
#include "metal.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "backends/metal/metal.hpp"
#include "interpreter.hpp"

namespace faltung::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

class PythonHost final : public metal::Host {
 public:
  explicit PythonHost(nb::object host) : host_(std::move(host)) {}

  int64_t allocate(std::size_t bytes) override {
    const nb::gil_scoped_acquire locked;
    return nb::cast<int64_t>(call("allocate", bytes));
  }
  void release(int64_t buffer) noexcept override {
    const nb::gil_scoped_acquire locked;
    try {
      call_python(host_.attr("release"), nb::make_tuple(buffer));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the buffer then stays.
    }
  }
  void upload(int64_t buffer, int64_t offset, std::span<const std::byte> bytes) override {
    const nb::gil_scoped_acquire locked;
    call("upload", buffer, offset, nb::bytearray(bytes.data(), bytes.size()));
  }
  void download(int64_t buffer, int64_t offset, std::span<std::byte> bytes) override {
    const nb::gil_scoped_acquire locked;
    const nb::bytearray target(bytes.data(), bytes.size());
    call("download", buffer, offset, target);
    std::memcpy(bytes.data(), target.data(), bytes.size());
  }
  void wait() override {
    const nb::gil_scoped_acquire locked;
    call("wait");
  }
  void launch(const Launch& launch) override {
    const nb::gil_scoped_acquire locked;
    call("launch", launch.dtype, launch.kernel, launch.buffers, launch.parameters, launch.threads,
         launch.group_size);
  }

 private:
  /// PyTorch's errors become the library's, so that the planner can pass over a kernel that fails.
  template <class... Arguments>
  nb::object call(const char* method, const Arguments&... arguments) const {
    try {
      return call_python(host_.attr(method), nb::make_tuple(arguments...));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw Error(nb::str(error.value()).c_str());
    }
  }

  nb::object host_;
};

}  // namespace

void bind_metal(nb::module_& module) {
  module.attr("METAL_OFFSET_BITS") = metal::kOffsetBits;
  module.def("metal_source", &metal::source, "dtype"_a);
  module.def(
      "attach_metal",
      [](nb::object host, std::string description) {
        metal::attach(std::make_unique<PythonHost>(std::move(host)), std::move(description));
      },
      "host"_a, "description"_a);
}

}  // namespace faltung::python
