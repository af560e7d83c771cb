#include "cli/cli.hpp"

#include <CLI/CLI.hpp>
#include <cerrno>
#include <charconv>
#include <fstream>
#include <iostream>
#include <system_error>

#include "cli/commands.hpp"
#include "cli/problem_file.hpp"
#include "faltung/faltung.h"
#include "support/text.hpp"

namespace faltung::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadInput = 2;

constexpr const char* kFooter =
    R"(A problem is one pass of one layer, as FALTUNG_LOG=1 and faltung.torch.report() show it:

  forward|data|weight  f32|f64|bf16|f16  n=BATCH g=GROUPS c=IN k=OUT (channels in each group)
  in=56x56 out=56x56 kernel=7x7 [stride= dilation= pad= padding_mode=]
  [x= w= y=first|last] [bias=y] [accumulate]

Examples:
  faltung info
  faltung explain forward f32 n=8 g=96 in=56x56 out=56x56 kernel=7 pad=3
  faltung check weight bf16 n=2 c=8 k=16 in=100 out=98 kernel=3 --json
  faltung bench data bf16 n=128 c=64 k=64 in=56x56 out=56x56 kernel=3 pad=1 --device cuda
  FALTUNG_LOG=1 python train.py 2> layers.log; faltung tune layers.log --device cuda

The exit status is 0 on success, 1 if the command failed, and 2 for bad arguments or a bad FILE.)";

struct Arguments {
  std::vector<std::string> problem;
  std::string file;
  std::string device = "cpu";
  std::string search = "measure";
  Target target;
  bool json = false;
};

Device parse_device(const std::string& text) {
  const std::string lower = lowercase(text);
  if (lower == "cpu") return Device::cpu();
  if (lower == "metal") return Device::metal();
  for (const Device first : {Device::cuda(), Device::hip()}) {
    const std::string name = to_string(first);
    const std::string prefix = name.substr(0, name.size() - 1);
    if (lower + ':' == prefix) return first;
    if (int index = 0; lower.starts_with(prefix)) {
      const char* const end = lower.data() + lower.size();
      const auto number = std::from_chars(lower.data() + prefix.size(), end, index);
      if (number.ec == std::errc() && number.ptr == end && index >= 0) return {first.kind, index};
    }
  }
  reject("--device", "cpu, cuda, cuda:INDEX, hip, hip:INDEX or metal", concat('"', text, '"'));
}

std::vector<Problem> read_problems(const std::string& path) {
  std::ifstream file;
  if (path != "-") file.open(path, std::ios::binary);
  std::istream& in = path == "-" ? std::cin : file;
  if (in) in.peek();  // A folder opens, and fails only when it is read.
  if (in.fail()) throw ArgumentError(concat(path, ": ", std::generic_category().message(errno)));
  return parse_problem_file(path, concat(in.rdbuf()));
}

/// Passes on a whole number in decimal, and what follows it. Left to itself, CLI11 wraps a negative
/// number round, clips one that is too large, and reads a leading zero as octal.
CLI::Validator whole_number() {
  const auto normalise = [](std::string& text) {
    std::uint64_t number = 0;
    const char* const end = text.data() + text.size();
    const auto [rest, error] = std::from_chars(text.data(), end, number);
    const std::string unit(rest, end);
    if (error != std::errc() || unit.find_first_of("0123456789.,") != std::string::npos) {
      return concat("expected a whole number from 0 to 2^64 - 1, got \"", text, '"');
    }
    text = concat(number, unit);
    return std::string();
  };
  return {normalise, ""};
}

void add_target_options(CLI::App& command, Arguments& arguments) {
  Policy& policy = arguments.target.policy;
  command.add_option("--device", arguments.device, "cpu (the default), cuda, cuda:1, hip, ...");
  command.add_option("--threads", arguments.target.context.threads, "On the CPU; all by default")
      ->transform(whole_number())
      ->check(CLI::Range(1, 4096));
  command.add_option("--solvers", policy.solvers,
                     "Only these, such as 'cuda.depthwise*,cuda.cudnn'");
  command.add_option("--max-workspace", policy.max_workspace, "Such as 512MiB; 4GiB by default")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->transform(whole_number());  // The last transform runs first.
  command.add_flag("--tf32", policy.math.tf32, "Allow TF32, as PyTorch does by default on a GPU");
  command.add_flag("--deterministic", policy.deterministic, "Only kernels that repeat their bits");
  command.add_flag_callback(
      "--no-vendor", [&] { policy.vendor = false; }, "Only faltung's own kernels");
  command.add_flag("--transforms,!--no-transforms", policy.math.transforms,
                   "Allow Winograd's transform, and a vendor's of any kind; off by default");
}

void describe_commands(CLI::App& app, Arguments& arguments) {
  app.set_version_flag("--version", faltung_version());
  app.footer(kFooter);
  app.require_subcommand(0, 1);
  const auto add = [&](const char* name, const char* description) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, description);
    command.add_flag("--json", arguments.json, "Print an array with an object for each row");
    return command;
  };

  add("info", "Devices, solvers and libraries, or why they are missing");
  for (CLI::App* command : {&add("explain", "Every solver's offer for a problem, or its refusal"),
                            &add("check", "Every candidate's error against the fp64 reference"),
                            &add("bench", "Every candidate's time, beside the device's floor")}) {
    const bool optional = command->get_name() == "check";
    command
        ->add_option("PROBLEM", arguments.problem,
                     optional ? "Without one, a built-in list of hard cases"
                              : "See below; quotes are optional")
        ->required(!optional);
    add_target_options(*command, arguments);
  }
  CLI::App& tune = add("tune", "Tune the problems in a file ahead of time, and store the results");
  tune.add_option("FILE", arguments.file,
                  "One problem on each line, or a whole log; - is standard input")
      ->required();
  tune.add_option("--search", arguments.search, "How hard to look; measure by default")
      ->check(CLI::IsMember({"measure", "exhaustive"}));
  add_target_options(tune, arguments);
  app.add_subcommand("run", "Run a PyTorch program with faltung turned on")->prefix_command();
}

Table execute(const std::string& command, const Arguments& arguments) {
  if (command == "info") return info();
  if (command == "run") {
    throw ArgumentError("run: this command is the Python package's. Use `python -m faltung run`");
  }
  Target target = arguments.target;
  target.device = parse_device(arguments.device);
  if (command == "tune") {
    if (target.policy.deterministic) {
      throw ArgumentError(
          "--deterministic: such plans are never timed, so there is nothing to tune");
    }
    target.policy.search = arguments.search == "measure" ? Search::measure : Search::exhaustive;
    return tune(read_problems(arguments.file), target);
  }
  if (arguments.problem.empty()) return check_edge_cases(target);
  const std::string text = join(arguments.problem, " ");
  const Problem problem = parse_problem(std::string_view(text).substr(0, text.find('#')));
  if (command == "explain") return explain(problem, target);
  return command == "check" ? check(problem, target) : bench(problem, target);
}

int complain(std::string_view message, int status) {
  for (const std::string_view line : split(message, '\n')) std::cerr << "faltung: " << line << '\n';
  return status;
}

}  // namespace

int run(const std::vector<std::string>& arguments) {
  CLI::App app("Looks into faltung's convolution kernels, and tunes them.", "faltung");
  try {
    Arguments parsed;
    describe_commands(app, parsed);
    try {
      app.parse(std::vector(arguments.rbegin(), arguments.rend()));
    } catch (const CLI::ParseError& error) {
      return app.exit(error) == 0 ? 0 : kBadInput;
    }
    if (app.get_subcommands().empty()) {
      std::cerr << app.help();
      return kBadInput;
    }
    const Table table = execute(app.get_subcommands().front()->get_name(), parsed);
    (parsed.json ? print_json : print_text)(table, std::cout);
    if (!std::cout.flush()) return complain("cannot write to standard output", kFailure);
    return table.failure.empty() ? 0 : complain(table.failure, kFailure);
  } catch (const ArgumentError& error) {
    return complain(error.what(), kBadInput);
  } catch (const std::exception& error) {
    return complain(error.what(), kFailure);
  }
}

}  // namespace faltung::cli
