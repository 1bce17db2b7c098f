/* Loads a bmodel with Sophgo's runtime, and carries out requests on its nets.
 *
 * Usage: serve BMODEL
 *
 * A request on standard input starts with one of these lines, and is answered on standard output
 * with a 64-bit number, after any bytes that it asks for. The number is the most device memory that
 * the runtime has held so far. One is also sent once the bmodel is loaded.
 *
 *   write NET STAGE INPUT OFFSET SIZE   followed by SIZE bytes, which go into that input
 *   read NET STAGE OUTPUT 0 SIZE        gives the first SIZE bytes of that output
 *   run NET STAGE 0 0 COUNT             followed by COUNT ints: the second axis of the first inputs
 *
 * Inputs and outputs stay in the memory that the runtime gave the net. A net finds its KV cache only
 * there.
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bmlib_runtime.h"

/* The part of libbmrt's interface that is used here. The toolchain has no header for it. */
enum { MAX_AXES = 8, SHARE_WORKING_MEMORY = 1 };

struct shape {
  int axes;
  int lengths[MAX_AXES];
};

struct tensor {
  int type;
  struct shape shape;
  bm_device_mem_t memory;
  int layout;
};

struct stage {
  struct shape *shapes[2]; /* of the inputs, and of the outputs */
  bm_device_mem_t *memory[2];
};

struct net {
  const char *name;
  bool is_dynamic;
  int inputs;
  const char **input_names;
  int *input_types;
  float *input_scales;
  int outputs;
  const char **output_names;
  int *output_types;
  float *output_scales;
  int stage_count;
  struct stage *stages;
};

void *bmrt_create(bm_handle_t device);
void bmrt_set_flags(void *runtime, uint32_t flags);
bool bmrt_load_bmodel(void *runtime, const char *path);
const struct net *bmrt_get_network_info(void *runtime, const char *name);
bool bmrt_launch_tensor_ex(void *runtime, const char *name, const struct tensor *inputs,
                           int input_count, struct tensor *outputs, int output_count,
                           bool outputs_have_memory, bool outputs_have_layout);

/* The emulator's library reports no use of memory, so the runtime's calls to it are counted. */
static uint64_t held, most_held;
/* The library's functions call each other, and only the outermost call counts. */
static __thread int depth;

#define COUNTED(name, parameters, arguments)                                                       \
  bm_status_t name parameters {                                                                    \
    depth++;                                                                                       \
    bm_status_t status = ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))arguments;                   \
    if (--depth == 0 && status == BM_SUCCESS && (held += memory->size) > most_held)                \
      most_held = held;                                                                            \
    return status;                                                                                 \
  }

COUNTED(bm_malloc_device_byte, (bm_handle_t device, bm_device_mem_t *memory, unsigned size),
        (device, memory, size))
COUNTED(bm_malloc_device_byte_u64,
        (bm_handle_t device, bm_device_mem_u64_t *memory, unsigned long long size),
        (device, memory, size))
COUNTED(bm_malloc_device_byte_heap_mask,
        (bm_handle_t device, bm_device_mem_t *memory, int heaps, unsigned size),
        (device, memory, heaps, size))
COUNTED(bm_malloc_device_byte_heap_mask_u64,
        (bm_handle_t device, bm_device_mem_u64_t *memory, int heaps, unsigned long long size),
        (device, memory, heaps, size))

#define RELEASED(name, type)                                                                       \
  void name(bm_handle_t device, type memory) {                                                     \
    if (depth++ == 0)                                                                              \
      held -= memory.size;                                                                         \
    ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))(device, memory);                                 \
    depth--;                                                                                       \
  }

RELEASED(bm_free_device, bm_device_mem_t)
RELEASED(bm_free_device_u64, bm_device_mem_u64_t)

static void require(bool holds, const char *otherwise) {
  if (!holds) {
    fprintf(stderr, "error: %s\n", otherwise);
    _exit(1);
  }
}

/* Runs a stage, with the second axis of its first `count` inputs cut to `lengths`. */
static void run(bm_handle_t device, void *runtime, const struct net *net, const struct stage *stage,
                const int *lengths, int count) {
  struct tensor inputs[net->inputs], outputs[net->outputs];
  for (int i = 0; i < net->inputs; i++) {
    inputs[i] = (struct tensor){net->input_types[i], stage->shapes[0][i], stage->memory[0][i], 0};
    if (i < count)
      inputs[i].shape.lengths[1] = lengths[i];
  }
  for (int i = 0; i < net->outputs; i++)
    outputs[i] = (struct tensor){net->output_types[i], stage->shapes[1][i], stage->memory[1][i], 0};
  require(bmrt_launch_tensor_ex(runtime, net->name, inputs, net->inputs, outputs, net->outputs,
                                true, false),
          "the runtime cannot start the net");
  /* bm_thread_sync waits for the first core alone, while the others may still be in the net. */
  unsigned cores;
  require(bm_get_tpu_scalar_num(device, &cores) == BM_SUCCESS, "cannot count the cores");
  for (unsigned core = 0; core < cores; core++)
    require(bm_thread_sync_from_core(device, core) == BM_SUCCESS, "the net did not finish");
}

int main(int argc, char **argv) {
  require(argc == 2, "usage: serve BMODEL");
  /* The runtime prints its log on standard output. */
  FILE *answers = fdopen(dup(STDOUT_FILENO), "w");
  require(answers && dup2(STDERR_FILENO, STDOUT_FILENO) >= 0, "cannot keep standard output");
  setvbuf(stdout, NULL, _IONBF, 0);

  bm_handle_t device;
  require(bm_dev_request(&device, 0) == BM_SUCCESS, "the emulator does not start");
  void *runtime = bmrt_create(device);
  require(runtime, "the runtime does not start");
  bmrt_set_flags(runtime, SHARE_WORKING_MEMORY);
  require(bmrt_load_bmodel(runtime, argv[1]), "the runtime cannot load the bmodel");

  for (;;) {
    fwrite(&most_held, sizeof most_held, 1, answers);
    fflush(answers);
    char line[512], verb[8], name[256];
    unsigned stage_number, port, offset, size;
    /* Stopping the emulator's threads in order takes longer than a small model runs. */
    if (!fgets(line, sizeof line, stdin))
      _exit(0);
    require(sscanf(line, "%7s %255s %u %u %u %u", verb, name, &stage_number, &port, &offset,
                   &size) == 6,
            "a request cannot be read");
    const struct net *net = bmrt_get_network_info(runtime, name);
    require(net && stage_number < (unsigned)net->stage_count, "there is no such net or stage");
    const struct stage *stage = &net->stages[stage_number];

    bool is_run = !strcmp(verb, "run"), is_read = !strcmp(verb, "read");
    size_t length = is_run ? size * sizeof(int) : size;
    void *bytes = malloc(length + 1);
    require(bytes && (is_read || fread(bytes, 1, length, stdin) == length),
            "a request is cut short");
    if (is_run) {
      run(device, runtime, net, stage, bytes, size);
    } else {
      require(port < (unsigned)(is_read ? net->outputs : net->inputs), "there is no such tensor");
      bm_device_mem_t memory = stage->memory[is_read][port];
      require((uint64_t)offset + size <= memory.size, "a request goes beyond its tensor");
      bm_status_t status = is_read
                               ? bm_memcpy_d2s_partial_offset(device, bytes, memory, size, offset)
                               : bm_memcpy_s2d_partial_offset(device, memory, bytes, size, offset);
      require(status == BM_SUCCESS, "cannot copy a tensor");
      if (is_read)
        fwrite(bytes, 1, length, answers);
    }
    free(bytes);
  }
}
