#include "backends/gpu/runtime/driver.hpp"

#include <array>

#include "core/text.hpp"

namespace faltung::gpu {
namespace {

/// The share of the memory bus's rate that a plain copy reaches.
constexpr double kBusEfficiency = 0.9;

}  // namespace

Driver::Opened Driver::open(int index) const {
  check(init_(0), "start");
  int count = 0;
  check(device_count_(&count), "count its devices");
  if (index < 0 || index >= count) reject("device", concat("a GPU index below ", count), index);
  int device = 0;
  check(device_(&device, index), "find the device");

  std::array<char, 256> name{};
  check(name_(name.data(), name.size(), device), "name the device");
  Opened opened = describe(device);
  opened.name = name.data();
  return opened;
}

void Driver::check(Result result, std::string_view action) const {
  if (result == kSuccess) return;
  const char* text = error_text(result);
  throw Error(concat(kind_ == Device::Kind::cuda ? "CUDA" : "HIP", " could not ", action, ": ",
                     text != nullptr ? text : "unknown error", " (", result, ')'));
}

int Driver::attribute(int which, int device) const {
  int value = 0;
  check(attribute_(&value, which, device), "describe the device");
  return value;
}

Hardware Driver::hardware(const Attributes& attributes, int device) const {
  const double bus_bytes_per_cycle = 2 * attribute(attributes.memory_bus_bits, device) / 8.0;
  return {.capability = 0,
          .multiprocessors = attribute(attributes.multiprocessors, device),
          .shared_bytes = attribute(attributes.shared_bytes_per_block, device),
          .clock = 1e3 * attribute(attributes.clock_kilohertz, device),
          .bandwidth = kBusEfficiency * bus_bytes_per_cycle * 1e3 *
                       attribute(attributes.memory_clock_kilohertz, device)};
}

}  // namespace faltung::gpu
