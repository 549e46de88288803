// The rest of the HIP runtime's double: modules, which are host shared objects, and launches.
//
// Blocks run one after another. A block's threads are fibers, which yield at a barrier or a
// shuffle. Nothing here needs a lock, since the runtime runs one task at a time.

#define _GNU_SOURCE
#undef _FORTIFY_SOURCE  // it forbids jumping between stacks
#include <dlfcn.h>
#include <elf.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#include "double.h"
#include "thread.h"

enum { MAX_THREADS = 1024, STACK_BYTES = 128 << 10 };
enum { HISTORY = 16 };  // A partner may be a whole reduction's shuffles behind.
enum { IN_REGISTERS = 6, FEW = 32, MANY = 512 };
enum { PARAM_BUFFER_POINTER = 1, PARAM_BUFFER_SIZE, PARAM_END };

typedef struct {
  void (*kernel)();
  unsigned blocks, threads, wavefront, count;
  uint64_t words[IN_REGISTERS + MANY];
} Launch;

typedef struct {
  jmp_buf place;
  bool exists, is_done;
  unsigned barriers, shuffles;
  double offered[HISTORY];
} Fiber;

static Fiber fibers[MAX_THREADS];
static jmp_buf scheduler;
static Launch launch;
static struct DoubleThread now;

static void yield(void) {
  if (!_setjmp(fibers[now.thread.x].place)) _longjmp(scheduler, 1);
}

// The scheduler resumes no thread that has passed more barriers than another.
static void barrier(void) { fibers[now.thread.x].barriers++, yield(); }

static double shuffle_xor(double value, int lanes, int width) {
  Fiber *self = &fibers[now.thread.x], *partner = &fibers[now.thread.x ^ lanes];
  if (lanes >= width || width > (int)launch.wavefront) abort();
  self->offered[self->shuffles++ % HISTORY] = value;
  while (partner->shuffles < self->shuffles) {
    if (partner->is_done || partner->barriers != self->barriers) abort();  // undefined on a card
    yield();
  }
  return partner->offered[(self->shuffles - 1) % HISTORY];
}

// Every parameter is 64 bits wide. On x86-64 those after the sixth lie on the stack in order, just
// as the members of a large struct do.
#define CALL_WITH(count)               \
  struct {                             \
    uint64_t words[count];             \
  }* rest = (void*)(w + IN_REGISTERS); \
  launch.kernel(w[0], w[1], w[2], w[3], w[4], w[5], *rest)

static void serve(void) {
  for (const uint64_t* w = launch.words;; yield()) {
    if (launch.count <= IN_REGISTERS + FEW) {
      CALL_WITH(FEW);
    } else {
      CALL_WITH(MANY);
    }
    fibers[now.thread.x].is_done = true;
  }
}

static void resume(Fiber* fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber->exists) _longjmp(fiber->place, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = (stack_t){.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
  makecontext(&start, serve, 0);
  fiber->exists = true;
  setcontext(&start);
}

static void run_block(void) {
  for (Fiber* f = fibers; f < fibers + launch.threads; f++) {
    f->is_done = false, f->barriers = f->shuffles = 0;
  }
  for (unsigned passed = 0, running = launch.threads; running;) {
    bool all_arrived = true;
    for (now.thread.x = 0; now.thread.x < launch.threads; now.thread.x++) {
      Fiber* fiber = &fibers[now.thread.x];
      if (fiber->is_done || fiber->barriers > passed) continue;
      resume(fiber);
      running -= fiber->is_done;
      all_arrived &= fiber->is_done || fiber->barriers > passed;
    }
    passed += all_arrived;
  }
}

static size_t size_of(const Launch* l) { return offsetof(Launch, words) + 8 * l->count; }

static void run(void* arguments) {
  memcpy(&launch, arguments, size_of(arguments));
  now.barrier = barrier, now.shuffle_xor = shuffle_xor;
  for (now.block.x = 0; now.block.x < launch.blocks; now.block.x++) run_block();
}

int hipModuleLoadData(void** module, const Elf64_Ehdr* image) {
  if (memcmp(image->e_ident, ELFMAG, SELFMAG)) return double_fail(hipErrorInvalidImage);
  const size_t size = image->e_shoff + image->e_shnum * image->e_shentsize;
  char path[] = P_tmpdir "/onedpy-module-XXXXXX";
  const int file = mkstemp(path);
  *module = write(file, image, size) == (ssize_t)size ? dlopen(path, RTLD_NOW) : NULL;
  close(file), unlink(path);
  if (!*module) return double_fail(hipErrorInvalidImage);
  *(struct DoubleThread**)dlsym(*module, "double_thread") = &now;
  return hipSuccess;
}

int hipModuleGetFunction(void** function, void* module, const char* name) {
  return (*function = dlsym(module, name)) ? hipSuccess : double_fail(hipErrorNotFound);
}

int hipModuleLaunchKernel(void (*kernel)(), unsigned blocks, unsigned grid_y, unsigned grid_z,
                          unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
                          Stream* stream, void** parameters, size_t** extra) {
  if (!blocks || !threads || threads > MAX_THREADS) return double_fail(hipErrorInvalidValue);
  if ((uint64_t)blocks * threads > UINT32_MAX) return double_fail(hipErrorInvalidConfiguration);
  const bool is_modelled = grid_y * grid_z * block_y * block_z == 1 && !shared && !parameters;
  if (!is_modelled || (size_t)extra[0] != PARAM_BUFFER_POINTER ||
      (size_t)extra[2] != PARAM_BUFFER_SIZE || (size_t)extra[4] != PARAM_END ||
      *extra[3] > sizeof launch.words) {
    return double_fail(hipErrorInvalidValue);
  }
  const unsigned wavefront = strncmp(double_arch(), "gfx9", 4) ? 32 : 64;
  Launch queued = {kernel, blocks, threads, wavefront, *extra[3] / 8};
  memcpy(queued.words, extra[1], *extra[3]);
  return double_enqueue(stream, run, &queued, size_of(&queued));
}
