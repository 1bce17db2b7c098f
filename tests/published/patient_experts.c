/* The emulator's kernel for experts reads the numbers of the chosen ones from device memory, and does not
 * wait for the queued commands that write them. Loaded before the emulator, this makes it wait. */

#include <dlfcn.h>

void api_mlp_global(void *inputs, void *outputs, void *settings) {
    void *emulator = dlopen("libcmodel.so", RTLD_LAZY);
    void (*wait_for_commands)(void) = dlsym(emulator, "tpu_poll");
    void (*run)(void *, void *, void *) = dlsym(emulator, "api_mlp_global");
    wait_for_commands();
    run(inputs, outputs, settings);
}
