// faltung: convolution and its derivatives, on CPUs and GPUs. This header brings the whole C++ API.
#pragma once

#include "faltung/context.hpp"
#include "faltung/conv.hpp"
#include "faltung/error.hpp"
#include "faltung/options.hpp"
#include "faltung/planner.hpp"
#include "faltung/policy.hpp"
#include "faltung/problem.hpp"
#include "faltung/solver.hpp"
#include "faltung/tensor.hpp"
