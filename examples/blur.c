// Blurs a short signal through the C interface: plan once, then run in a workspace of one's own.
//
//   cc blur.c $(pkg-config --cflags --libs faltung)
#include <faltung/faltung.h>
#include <stdio.h>
#include <stdlib.h>

static void check(faltung_status status) {
  if (status == FALTUNG_OK) return;
  fprintf(stderr, "%s\n", faltung_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  float signal[] = {0, 0, 4, 0, 0, 8};
  float filter[] = {0.25F, 0.5F, 0.25F};
  float blurred[6];
  const int64_t signal_sizes[] = {1, 1, 6};  // Batch, channels, length.
  const int64_t filter_sizes[] = {1, 1, 3};

  const faltung_tensor x = FALTUNG_TENSOR_INIT(signal, 3, signal_sizes);
  const faltung_tensor w = FALTUNG_TENSOR_INIT(filter, 3, filter_sizes);
  const faltung_tensor y = FALTUNG_TENSOR_INIT(blurred, 3, signal_sizes);
  faltung_tensors tensors = FALTUNG_TENSORS_INIT;
  tensors.x = &x;
  tensors.w = &w;
  tensors.y = &y;
  faltung_options options = FALTUNG_OPTIONS_INIT;
  options.padding_rule[0] = FALTUNG_PADDING_SAME;

  faltung_plan* plan = NULL;
  check(faltung_plan_create(FALTUNG_FORWARD, &tensors, &options, NULL, NULL, &plan));
  const size_t bytes = (faltung_plan_workspace_size(plan) + 63) / 64 * 64;
  void* workspace = aligned_alloc(64, bytes);
  check(faltung_plan_run(plan, &tensors, workspace, bytes, NULL));

  printf("%s gives", faltung_plan_recipe(plan));
  for (int i = 0; i < 6; ++i) printf(" %g", blurred[i]);
  printf("\n");

  free(workspace);
  faltung_plan_destroy(plan);
  return EXIT_SUCCESS;
}
