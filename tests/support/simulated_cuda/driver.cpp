// A stand-in for libcuda.so.1. It is as lazy and as strict as a real driver may be: work is done only when someone
// waits for it, new memory holds rubbish, and a kernel that touches freed memory crashes the process.
#include <dlfcn.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <xmmintrin.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

struct Index {
  unsigned x, y, z, unused;
};
struct Kernel {
  const char* name;
  void (*start)(void**);
  size_t sizes[32];
};
struct Node {  // This is how CUDA_KERNEL_NODE_PARAMS starts.
  Kernel* kernel;
  unsigned grid[3], block[3], shared_bytes;
  void** arguments;
};
using Work = std::vector<std::function<void()>>;
struct Stream {
  int* context;
  Work work;
};
enum { kInvalidValue = 1, kOutOfMemory = 2, kInvalidImage = 200, kInvalidContext = 201, kNotFound = 500 };

extern "C" {  // Tests read and set the first few.
long architectures[] = {90, 75, 52}, driver_version = 13000, capacity = 1L << 30, used, num_pinned, num_graphs,
     num_mmas;
alignas(16) Index threadIdx, blockIdx;
}

// The threads of a block are fibers. A warp runs on to its next barrier before the next warp starts, which exposes
// races.
enum Stop { kAtInstruction, kAtBarrier, kAtEnd };
static struct {
  jmp_buf place;
  Stop stop;
  char* stack;
  unsigned a[2], b;
} fibers[1024];
static jmp_buf scheduler;
static Kernel* running;
static void** running_arguments;
static signed char matrix_a[16][16], matrix_b[16][8];

static void stop_at(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].stack) _longjmp(fibers[thread].place, 1);
  ucontext_t fresh;
  getcontext(&fresh);
  fresh.uc_stack = {fibers[thread].stack = new char[1 << 17], 0, 1 << 17};
  makecontext(
      &fresh,
      [] {
        for (;; stop_at(kAtEnd)) running->start(running_arguments);
      },
      0);
  setcontext(&fresh);
}

// The fragments lie as the PTX ISA says for mma.m8n8k16, and for mma.m16n8k16 with integers.
static void gather_fragments(unsigned warp) {
  for (int lane = 0; lane < 32; ++lane) {
    const auto& fiber = fibers[warp + lane];
    if (fiber.stop != kAtInstruction) std::abort();  // All of a warp must execute the instruction.
    for (int i = 0; i < 8; ++i) matrix_a[lane / 4 + i / 4 * 8][lane % 4 * 4 + i % 4] = fiber.a[i / 4] >> i % 4 * 8;
    for (int i = 0; i < 4; ++i) matrix_b[lane % 4 * 4 + i][lane / 4] = fiber.b >> i * 8;
  }
}

static void run_block(unsigned threads) {
  for (bool is_first = true, goes_on = true; goes_on; is_first = false) {
    goes_on = false;
    for (unsigned warp = 0; warp < threads; warp += 32) {
      for (int stops = 0; !stops || stops & 1 << kAtInstruction;) {
        if (stops) gather_fragments(warp);
        stops = 0;
        for (unsigned thread = warp; thread < warp + 32; ++thread) {
          if (is_first || fibers[thread].stop != kAtEnd) resume(thread);
          stops |= 1 << fibers[thread].stop;
        }
        goes_on |= stops & 1 << kAtBarrier;
      }
    }
  }
}

static void report_fault(int, siginfo_t* fault, void*) {
  fprintf(stderr, "%s faulted at %p, in thread %u of block %u, %u, %u\n", running->name, fault->si_addr, threadIdx.x,
          blockIdx.x, blockIdx.y, blockIdx.z);
  std::abort();
}

static void run_grid(const Node& node, std::vector<std::string> values) {
  std::vector<void*> arguments;
  for (auto& value : values) arguments.push_back(value.data());
  running = node.kernel, running_arguments = arguments.data();
  struct sigaction own = {}, earlier[2];
  own.sa_sigaction = report_fault, own.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &own, earlier), sigaction(SIGILL, &own, earlier + 1);
  const unsigned flags = _mm_getcsr(), *n = node.grid;
  _mm_setcsr(flags | 0x8040);  // Denormal inputs and results are flushed.
  for (unsigned i = n[0] * n[1] * n[2]; i--;) {
    blockIdx = {i % n[0], i / n[0] % n[1], i / n[0] / n[1]};
    run_block(node.block[0]);
  }
  _mm_setcsr(flags);
  sigaction(SIGSEGV, earlier, nullptr), sigaction(SIGILL, earlier + 1, nullptr);
}

static std::mutex mutex;
static int primary_contexts[3];  // Each counts its users.
static thread_local std::vector<int*> contexts;
static std::map<char*, size_t, std::greater<>> allocations, pinned;

// The memory ends at a page that nothing may touch, as nearly as the alignment of 256 bytes allows.
static char* take(size_t size) {
  const size_t room = (size + 4095) / 4096 * 4096;
  char* start = (char*)mmap(nullptr, room + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(start, room, PROT_READ | PROT_WRITE);
  return (char*)memset(start + (room - size) / 256 * 256, 0xff, size);
}

static int give_back(decltype(allocations)& table, char* start) {
  if (!table.count(start)) return kInvalidValue;
  mmap(start - (size_t)start % 4096, table[start], PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  return table.erase(start), 0;
}

static int enqueue(Stream* stream, std::vector<char*> starts, size_t size, std::function<void()> work) {
  for (char* start : starts) {
    const auto found = allocations.lower_bound(start);
    if (found == allocations.end() || start + size > found->first + found->second) return kInvalidValue;
  }
  return stream->context == contexts.back() ? (stream->work.push_back(work), 0) : kInvalidContext;
}

#define ANYWHERE(name, parameters, ...) \
  int name parameters {                 \
    std::lock_guard lock(mutex);        \
    __VA_ARGS__;                        \
    return 0;                           \
  }
#define IN_CONTEXT(name, parameters, ...) \
  ANYWHERE(name, parameters, if (contexts.empty()) return kInvalidContext; __VA_ARGS__)

extern "C" {
void __syncthreads() { stop_at(kAtBarrier); }

int __dp4a(int a, int b, int sum) {
  for (int at = 0; at < 32; at += 8) sum += (signed char)(a >> at) * (signed char)(b >> at);
  return sum;
}

unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= (((size_t)high << 32 | low) >> (selectors >> 4 * i & 7) * 8 & 255) << 8 * i;
  return bytes;
}

void multiply_in_warp(int num_rows, int* const* d, const unsigned* a, unsigned b, const int* c) {
  memcpy(fibers[threadIdx.x].a, a, num_rows / 2);
  fibers[threadIdx.x].b = b;
  stop_at(kAtInstruction);
  for (int i = 0, lane = threadIdx.x % 32; i < num_rows / 4; ++i, ++num_mmas) {
    int sum = c[i];
    for (int k = 0; k < 16; ++k) sum += matrix_a[lane / 4 + i / 2 * 8][k] * matrix_b[k][lane % 4 * 2 + i % 2];
    *d[i] = sum;
  }
}

// clang-format off
ANYWHERE(cuGetProcAddress_v2, (const char* name, void** function), *function = dlsym(RTLD_DEFAULT, name))
ANYWHERE(cuInit, (unsigned flags), if (flags) return kInvalidValue)
ANYWHERE(cuDriverGetVersion, (int* version), *version = driver_version)
ANYWHERE(cuDeviceGetCount, (int* count), *count = 3)
ANYWHERE(cuDeviceGet, (int* device, int index), if ((*device = index) >= 3) return 101)
ANYWHERE(cuDeviceGetName, (char* name, int size, int device),
  snprintf(name, size, "Simulated %ld", architectures[device]))
ANYWHERE(cuDeviceTotalMem, (size_t* total), *total = capacity)
ANYWHERE(cuDeviceGetAttribute, (int* value, int key, int device),
  const int sm = architectures[device];  // The keys ask for the most threads, for being integrated, and for this.
  *value = std::map<int, int>{{1, 1024}, {18, 0}, {75, sm / 10}, {76, sm % 10}}.at(key))
ANYWHERE(cuDevicePrimaryCtxRetain, (int** context, int device), ++*(*context = primary_contexts + device))
ANYWHERE(cuDevicePrimaryCtxRelease, (int device), --primary_contexts[device])
ANYWHERE(cuCtxPushCurrent, (int* context), if (*context <= 0) return kInvalidContext; contexts.push_back(context))
IN_CONTEXT(cuCtxPopCurrent, (int** context), *context = contexts.back(); contexts.pop_back())
IN_CONTEXT(cuStreamCreate, (Stream** stream), *stream = new Stream{contexts.back()})
ANYWHERE(cuStreamDestroy, (Stream* stream), delete stream)
IN_CONTEXT(cuStreamSynchronize, (Stream* stream), for (auto& work : stream->work) work(); stream->work.clear())
IN_CONTEXT(cuMemGetInfo, (size_t* free, size_t* total), *free = capacity - used; *total = capacity)
IN_CONTEXT(cuMemAlloc, (char** start, size_t size),
  if (!size || size > capacity - used) return size ? kOutOfMemory : kInvalidValue;
  used += allocations[*start = take(size)] = size)
IN_CONTEXT(cuMemFree, (char* start), used -= allocations.at(start); return give_back(allocations, start))
IN_CONTEXT(cuMemHostAlloc, (char** start, size_t size), pinned[*start = take(size)] = size; ++num_pinned)
IN_CONTEXT(cuMemFreeHost, (char* start), --num_pinned; return give_back(pinned, start))
IN_CONTEXT(cuMemsetD8Async, (char* to, char byte, size_t n, Stream* stream),
  return enqueue(stream, {to}, n, [=] { memset(to, byte, n); }))
#define COPY(name, ...) IN_CONTEXT(name, (char* to, char* from, size_t size, Stream* stream), \
  return enqueue(stream, {__VA_ARGS__}, size, [=] { memcpy(to, from, size); }))
COPY(cuMemcpyHtoDAsync, to) COPY(cuMemcpyDtoHAsync, from) COPY(cuMemcpyDtoDAsync, to, from)
IN_CONTEXT(cuModuleLoadData, (void** module, char* path), if (!(*module = dlopen(path, RTLD_NOW))) return kInvalidImage)
IN_CONTEXT(cuModuleUnload, (void* module), dlclose(module))
IN_CONTEXT(cuModuleGetFunction, (void** kernel, void* module, char* name),
  if (!(*kernel = dlsym(module, (std::string("about_") + name).c_str()))) return kNotFound)
IN_CONTEXT(cuGraphCreate, (Work** graph), *graph = new Work; ++num_graphs)
// A node's handle is its number. Only a chain is taken, since nodes that depend on nothing could run in any order.
IN_CONTEXT(cuGraphAddKernelNode, (size_t* added, Work* graph, size_t* earlier, size_t num_earlier, Node* node),
  if ((num_earlier ? *earlier : 0) != graph->size() || node->block[0] > 1024) return kInvalidValue;
  if (!node->grid[0] || node->grid[1] - 1 >= 65535 || node->grid[2] - 1 >= 65535) return kInvalidValue;
  std::vector<std::string> values;
  for (int i = 0; node->kernel->sizes[i]; ++i) values.emplace_back((char*)node->arguments[i], node->kernel->sizes[i]);
  graph->push_back(std::bind(run_grid, *node, values));
  *added = graph->size())
IN_CONTEXT(cuGraphInstantiateWithFlags, (Work** executable, Work* graph), *executable = new Work(*graph); ++num_graphs)
IN_CONTEXT(cuGraphLaunch, (Work* graph, Stream* stream),
  return enqueue(stream, {}, 0, [=] { for (auto& node : *graph) node(); }))
IN_CONTEXT(cuGraphDestroy, (Work* graph), delete graph; --num_graphs)
IN_CONTEXT(cuGraphExecDestroy, (Work* graph), delete graph; --num_graphs)
// clang-format on
}
