// What the rest of the library sees of the Metal backend.
//
// faltung does not talk to Metal itself. A host does, which in practice is PyTorch: it compiles
// `source`, owns the buffers, and queues the launches on its own stream.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/backend.hpp"

namespace faltung::metal {

/// A Metal buffer has no address that the CPU could use. So the host numbers its buffers from one,
/// and an address is that number shifted left by this, plus an offset in bytes.
inline constexpr int kOffsetBits = 40;

/// It is called only on the threads that call faltung, and may throw Error.
class Host {
 public:
  virtual ~Host() = default;

  /// The new buffer's number, or zero if there is no room.
  virtual int64_t allocate(std::size_t bytes) = 0;
  virtual void release(int64_t buffer) noexcept = 0;
  /// These three come after the work that has been queued, and wait.
  virtual void upload(int64_t buffer, int64_t offset, std::span<const std::byte> bytes) = 0;
  virtual void download(int64_t buffer, int64_t offset, std::span<std::byte> bytes) = 0;
  virtual void wait() = 0;

  struct Launch {
    DType dtype;
    std::string kernel;
    std::vector<int64_t> buffers;     ///< Its first arguments. Zero stands for any buffer.
    std::vector<int64_t> parameters;  ///< Its last.
    int64_t threads;
    int64_t group_size;
  };
  virtual void launch(const Launch& launch) = 0;
};

/// All kernels for one dtype, in Metal 3.1.
std::string source(DType dtype);

/// Makes Device::metal() usable, for the life of the process. Only the first call counts.
void attach(std::unique_ptr<Host> host, std::string description);

/// Throws UnsupportedError if there is no host.
Backend& backend();
/// None unless the environment opts in.
std::vector<Solver> solvers();

}  // namespace faltung::metal
