// A hipRTC that compiles for the host, with AddressSanitizer. Its code is the path of a shared
// library, which the simulated run-time loads and executes in the runner.
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <mutex>
#include <sstream>
#include <string>

#include "simulation.hpp"

namespace {

namespace fs = std::filesystem;

constexpr int kCompilationError = 6;

struct Program {
  std::string name;
  std::map<std::string, std::string> files;
  std::string code;
  std::string log;
};

/// It lasts as long as the process, whose kernels lie in it.
struct Folder {
  Folder() { fs::create_directories(path); }
  ~Folder() { fs::remove_all(path); }

  fs::path path = fs::temp_directory_path() / ("faltung-kernels-" + std::to_string(getpid()));
};

std::pair<std::string, std::string> edit;

/// Its code and its log.
std::pair<std::string, std::string> compile(const Program& program, const fs::path& folder) {
  for (const auto& [name, text] : program.files) {
    fs::create_directories((folder / name).parent_path());
    std::ofstream(folder / name) << text;
  }
  std::ostringstream command;
  command << "cd " << folder << " && " << fs::path(FALTUNG_HOST_COMPILER)
          << " -std=c++20 -Og -fno-strict-aliasing -fsanitize=address,alignment "
             "-fno-sanitize-recover=all"
          << " -w -fPIC -shared -nostdlib -I. -I" << fs::path(FALTUNG_TESTS "/runner")
          << " -include " << fs::path(FALTUNG_TESTS "/amd/hip_on_host.hpp")
          << " kernel.cpp -o kernel.so -lgcc 2>log";
  if (program.name == "faltung_depthwise_bands")
    command << " -include " << fs::path(FALTUNG_TESTS "/amd/warp_on_host.hpp");
  if (std::system(command.str().c_str()) == 0) {  // NOLINT(bugprone-command-processor)
    return {std::string(simulation::kHostCode) + (folder / "kernel.so").string() + '\0', ""};
  }
  std::ostringstream log;
  log << std::ifstream(folder / "log").rdbuf();
  return {"", log.str()};
}

Program& program_of(void* handle) { return *static_cast<Program*>(handle); }

}  // namespace

void simulation::edit_kernels(std::string from, std::string to) {
  edit = {std::move(from), std::move(to)};
}

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int hiprtcVersion(int* major, int* minor) {
  *major = 9;
  *minor = 0;
  return 0;
}

const char* hiprtcGetErrorString(int /*error*/) { return "the host's compiler failed"; }

int hiprtcCreateProgram(void** handle, const char* text, const char* name, int headers,
                        const char* const* header_texts, const char* const* header_names) {
  auto* const program = new Program{name};
  for (int i = 0; i < headers; ++i) {
    std::string& header = program->files[header_names[i]] = header_texts[i];
    if (const std::size_t at = header.find(edit.first); at != std::string::npos)
      header.replace(at, edit.first.size(), edit.second);
  }
  program->files["kernel.cpp"] = std::string(text) +
                                 "extern \"C\" void entry(void** arguments) { call_kernel(" + name +
                                 ", arguments); }\n";
  *handle = program;
  return 0;
}

int hiprtcDestroyProgram(void** handle) {
  delete &program_of(*handle);
  return 0;
}

/// Every architecture gets the same code, so each kernel is compiled once.
int hiprtcCompileProgram(void* handle, int /*count*/, const char* const* /*options*/) {
  static const Folder folder;
  static std::mutex mutex;
  static std::map<std::string, std::shared_future<std::pair<std::string, std::string>>> known;
  Program& program = program_of(handle);
  std::unique_lock lock(mutex);
  auto& entry = known[program.files.at("kernel.cpp")];
  if (!entry.valid())
    entry = std::async(std::launch::deferred, compile, std::cref(program),
                       folder.path / std::to_string(known.size()));
  const auto result = entry;
  lock.unlock();
  std::tie(program.code, program.log) = result.get();
  return program.code.empty() ? kCompilationError : 0;
}

int hiprtcGetProgramLogSize(void* handle, std::size_t* size) {
  *size = program_of(handle).log.size();
  return 0;
}

int hiprtcGetProgramLog(void* handle, char* log) {
  program_of(handle).log.copy(log, std::string::npos);
  return 0;
}

int hiprtcGetCodeSize(void* handle, std::size_t* size) {
  *size = program_of(handle).code.size();
  return 0;
}

int hiprtcGetCode(void* handle, char* code) {
  program_of(handle).code.copy(code, std::string::npos);
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
