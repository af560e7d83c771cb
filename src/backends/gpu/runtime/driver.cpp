#include "backends/gpu/runtime/driver.hpp"

#include <unistd.h>

#include <array>

#include "support/text.hpp"

namespace faltung::gpu {
namespace {

/// The share of the memory bus's rate that a plain copy reaches.
constexpr double kBusEfficiency = 0.9;

}  // namespace

int Driver::device_count() const {
  check_start(init(0), "start");
  int count = 0;
  check_start(count_devices(&count), "count its devices");
  return count;
}

int Driver::device_at(int index) const {
  const int count = device_count();
  if (count == 0) throw UnsupportedError("the driver finds no GPU");
  if (index < 0 || index >= count) reject("device", concat("a GPU index below ", count), index);
  int device = 0;
  check(find_device(&device, index), "find the device");
  return device;
}

Driver::Description Driver::describe(int index) const { return describe_device(device_at(index)); }

Driver::Selection Driver::open(int index) const {
  Selection selection = 0;
  check_start(selection_of(&selection, device_at(index)), "open the device");
  return selection;
}

void Driver::check(Result result, std::string_view action) const {
  if (result == kSuccess) return;
  if (result == kOutOfMemory) fail_as(Failure::out_of_memory, result, action);
  fail_as(is_refusal(result) ? Failure::unsupported : Failure::fault, result, action);
}

void Driver::check_start(Result result, std::string_view action) const {
  if (result == kSuccess) return;
  fail_as(result == kOutOfMemory ? Failure::out_of_memory : Failure::unsupported, result, action);
}

void Driver::fail_as(Failure failure, Result result, std::string_view action) const {
  const char* text = error_text(result);
  fail(failure, concat(kind_ == Device::Kind::cuda ? "CUDA" : "HIP", " could not ", action, ": ",
                       text != nullptr ? text : "unknown error", " (", result, ')'));
}

int Driver::attribute(int which, int device) const {
  int value = 0;
  check(device_attribute(&value, which, device), "describe the device");
  return value;
}

Driver::Description Driver::describe_by(const Attributes& attributes, int device) const {
  std::array<char, 256> name{};
  check(device_name(name.data(), name.size(), device), "name the device");
  Description gpu{
      .name = name.data(),
      .hardware = {.capability = 0,
                   .multiprocessors = attribute(attributes.multiprocessors, device),
                   .shared_bytes = attribute(attributes.shared_bytes_per_block, device)},
      .memory_pools = allocate_in_order != nullptr && free_in_order != nullptr &&
                      attribute(attributes.memory_pools, device) != 0};

  // Estimates divide by these two, so a GPU that does not tell them keeps the defaults.
  const double clock = 1e3 * attribute(attributes.clock_kilohertz, device);
  const double bus_bytes_per_cycle = 2 * attribute(attributes.memory_bus_bits, device) / 8.0;
  const double bandwidth = kBusEfficiency * bus_bytes_per_cycle * 1e3 *
                           attribute(attributes.memory_clock_kilohertz, device);
  if (clock > 0) gpu.hardware.clock = clock;
  if (bandwidth > 0) gpu.hardware.bandwidth = bandwidth;
  return gpu;
}

void FirstUser::require_this_process() {
  const pid_t self = getpid();
  if (pid_t first = 0; !process_.compare_exchange_strong(first, self) && first != self) {
    throw UnsupportedError("a GPU cannot be used after a fork from a process that has used it");
  }
}

}  // namespace faltung::gpu
