#pragma once

// Marks what the shared library exports. All else is hidden.
#define FALTUNG_API __attribute__((visibility("default")))
