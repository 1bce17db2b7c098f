/* Calls the generated model on an image that is all red. */
#include <stdio.h>

#include "out/gray/gray.h"

int main(void) {
  static gray_arena arena;
  float image[GRAY_INPUT_0_COUNT] = {0}, gray[GRAY_OUTPUT_0_COUNT];
  for (int pixel = 0; pixel < GRAY_OUTPUT_0_COUNT; pixel++) image[pixel] = 1;
  if (gray_run(&arena, image, gray) != 0) return 1;
  printf("red is %.3f\n", gray[0]);
  return 0;
}
