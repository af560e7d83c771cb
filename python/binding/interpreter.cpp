#include "interpreter.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <thread>
#include <unordered_map>
#include <utility>

#include "support/tasks.hpp"

namespace faltung::python {
namespace {

namespace nb = nanobind;
using namespace std::chrono_literals;

/// How long the exit waits for a planner that is held up by one slow candidate.
constexpr auto kLongestWait = 5s;

std::atomic<int> planners = 0;
thread_local int own_planners = 0;  // A signal handler may plan, in the middle of planning.
std::thread::id exiting_thread;
std::terminate_handler earlier_handler = nullptr;

/// Takes a daemon thread out of the planner once Python has begun to exit. Nobody receives it.
struct Exiting : std::exception {};

struct CountedAsPlanner {
  CountedAsPlanner() { count(1); }
  ~CountedAsPlanner() { count(-1); }
  CountedAsPlanner(const CountedAsPlanner&) = delete;
  CountedAsPlanner& operator=(const CountedAsPlanner&) = delete;

  static void count(int change) {
    planners += change;
    own_planners += change;
  }
};

[[noreturn]] void sleep_or_terminate() {
  // While exit handlers run, a real error can still be told by its exception.
  const bool is_error = std::current_exception() && Py_IsInitialized() != 0;
  if (is_error || std::this_thread::get_id() == exiting_thread) earlier_handler();
  planners -= own_planners;
  while (true) pause();
}

void begin_exit() {
  exiting_thread = std::this_thread::get_id();
  if (earlier_handler == nullptr) earlier_handler = std::set_terminate(sleep_or_terminate);
}

/// The compilers and vendors' libraries that a planner calls are torn down right after this.
void wait_for_planners() {
  stop_tasks();
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (planners > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
}

PyObject* call(PyObject* function, PyObject* arguments) noexcept {
  return PyObject_Call(function, arguments, nullptr);
}

bool has_raised_on_a_signal() noexcept { return PyErr_CheckSignals() != 0; }

void leave_if_exiting() {
  if (Py_IsInitialized() == 0) throw Exiting();
}

class Locked {
 public:
  Locked() noexcept : state_(PyGILState_Ensure()) {}
  ~Locked() { PyGILState_Release(state_); }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;

 private:
  PyGILState_STATE state_;
};

void check_interrupt() {
  leave_if_exiting();
  const Locked locked;
  if (has_raised_on_a_signal()) throw nb::python_error();
}

class FrameworkAllocator final : public Allocator {
 public:
  explicit FrameworkAllocator(nb::handle borrow) : borrow_(borrow) {}

  void* allocate(std::size_t bytes, Device /*device*/, void* /*stream*/) override {
    leave_if_exiting();
    const Locked locked;
    const nb::object result = call_python(borrow_, nb::make_tuple(bytes));
    auto loan = nb::cast<std::optional<std::pair<nb::object, std::uintptr_t>>>(result);
    if (!loan) return nullptr;
    auto* block = reinterpret_cast<void*>(loan->second);
    owners_.emplace(block, std::move(loan->first));
    return block;
  }

  void deallocate(void* block, Device /*device*/, void* /*stream*/) noexcept override {
    if (Py_IsInitialized() == 0) return;
    const Locked locked;
    owners_.erase(block);
  }

 private:
  nb::handle borrow_;
  std::unordered_map<void*, nb::object> owners_;  // Guarded by the GIL.
};

}  // namespace

void prepare_for_exit() {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(begin_exit));
  Py_AtExit(wait_for_planners);
  pthread_atfork(nullptr, nullptr, [] { planners = own_planners; });
  nb::set_leak_warnings(false);  // What a daemon thread holds is never freed.
}

nb::object call_python(nb::handle function, nb::handle arguments) {
  PyObject* const result = call(function.ptr(), arguments.ptr());
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::callable exit_safe(const nb::callable& function) {
  static PyMethodDef definition{"kernel", call, METH_VARARGS, nullptr};
  return nb::steal<nb::callable>(PyCFunction_New(&definition, function.ptr()));
}

void interruptibly(const Borrow& borrow, void* stream, int threads,
                   const std::function<void(const Context&)>& work) {
  FrameworkAllocator allocator(borrow);
  without_gil([&] {
    const CountedAsPlanner counted;
    work({stream, &allocator, threads, check_interrupt});
  });
}

}  // namespace faltung::python
