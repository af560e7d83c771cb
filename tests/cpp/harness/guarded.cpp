#include "harness/guarded.hpp"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstring>

#include "harness/environment.hpp"
#include "problem/scalars.hpp"

namespace faltung::testing {
namespace {

/// A NaN in every dtype.
constexpr std::byte kFiller{0xff};

int64_t guard_bytes() {
  static const int bytes = setting("FALTUNG_TEST_GUARD", 4096);
  return bytes;
}

/// The bytes from the lowest element to the first.
int64_t lead(const View& shape, DType dtype) {
  return shape.elements() == 0 ? 0 : -shape.min_offset() * size_of(dtype);
}

}  // namespace

Guarded::Guarded(const View& shape, DType dtype, int alignment, Device device)
    : dtype_(dtype),
      device_(device),
      first_(round_up(guard_bytes() + lead(shape, dtype), kWorkspaceAlignment) +
             alignment % kWorkspaceAlignment),
      begin_(first_ - lead(shape, dtype)),
      end_(first_ + (shape.elements() == 0 ? 0 : (shape.max_offset() + 1) * size_of(dtype))),
      buffer_(shape.elements() == 0 ? 0 : end_ + guard_bytes(), device, {}),
      offsets_(shape.elements() == 0 ? 0 : 1, first_) {
  for (std::size_t axis = 0; axis < shape.sizes.size(); ++axis) {
    if (shape.sizes[axis] == 1) continue;
    std::vector<std::size_t> finer;
    finer.reserve(offsets_.size() * shape.sizes[axis]);
    for (const std::size_t offset : offsets_) {
      for (int64_t i = 0; i < shape.sizes[axis]; ++i) {
        finer.push_back(offset + i * shape.strides[axis] * size_of(dtype));
      }
    }
    offsets_ = std::move(finer);
  }
}

Guarded::~Guarded() { set_guards_open(true); }

void* Guarded::data() const { return offsets_.empty() ? nullptr : &buffer_.bytes()[first_]; }

void Guarded::set_guards_open([[maybe_unused]] bool open) const {
  if (device_ != Device::cpu() || buffer_.bytes().empty()) return;
  [[maybe_unused]] const auto bytes = buffer_.bytes();
  ASAN_UNPOISON_MEMORY_REGION(bytes.data(), bytes.size());
  if (open) return;
  ASAN_POISON_MEMORY_REGION(bytes.data(), begin_);
  ASAN_POISON_MEMORY_REGION(bytes.data() + end_, bytes.size() - end_);
}

void Guarded::write(const std::vector<double>& values) {
  if (buffer_.bytes().empty()) return;
  std::vector<std::byte> image(buffer_.bytes().size(), kFiller);
  visit_any_dtype(dtype_, [&]<class T>(T) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto value = static_cast<T>(values[i]);
      std::memcpy(&image[offsets_[i]], &value, sizeof(T));
    }
  });
  set_guards_open(true);
  backend_of(device_).upload(image.data(), buffer_.bytes().data(), image.size(), {});
  set_guards_open(false);
}

std::vector<double> Guarded::read() {
  if (buffer_.bytes().empty()) return {};
  std::vector<std::byte> image(buffer_.bytes().size());
  set_guards_open(true);
  backend_of(device_).download(buffer_.bytes().data(), image.data(), image.size(), {});
  set_guards_open(false);

  std::vector<double> values(offsets_.size());
  visit_any_dtype(dtype_, [&]<class T>(T value) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      std::memcpy(&value, &image[offsets_[i]], sizeof(T));
      values[i] = static_cast<double>(value);
    }
    for (const std::size_t offset : offsets_) std::fill_n(&image[offset], sizeof(T), kFiller);
  });
  // All bytes are alike if each is like the next.
  intact_ = image.front() == kFiller &&
            std::memcmp(image.data(), image.data() + 1, image.size() - 1) == 0;
  return values;
}

}  // namespace faltung::testing
