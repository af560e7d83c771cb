// Runs a GPU kernel's source on the CPU, with a fibre for each thread of a block.
//
// Blocks run one after another, and so do a block's waves. Within a wave each thread runs until it
// has to wait. The order is reversed from block to block and from launch to launch, so a missing
// barrier lets some thread see shared memory too early or too late.
//
// Kernels that are compiled for it include this file, so it is plain C and includes nothing.
#pragma once

// NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C.
#ifdef __cplusplus
extern "C" {
#endif

struct runner_grid {
  unsigned blocks;
  unsigned threads;  ///< In each block.
  unsigned wave_width;
};

/// One launch runs at a time. `before_block` may be null. Returns how often some threads of a block
/// waited for others that had ended.
int runner_launch(void (*kernel)(void** arguments), void** arguments, struct runner_grid grid,
                  void (*before_block)(void));

// The rest is for the kernel.
unsigned runner_thread(void);
unsigned runner_block(void);
unsigned runner_threads(void);
unsigned runner_blocks(void);
unsigned runner_wave_width(void);

/// Waits for the block's other threads, and returns whether any voted other than zero.
int runner_barrier(int vote);
/// Waits for the wave's other threads, and returns the sum of their values.
float runner_wave_sum(float value);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, readability-identifier-naming)
