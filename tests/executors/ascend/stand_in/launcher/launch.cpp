// The part of CANN's runtime that PyPTO 0.2.0 launches with. When its turn on the stream comes, a
// launch runs the wheel's host builds of the control flow and the scheduler, on `Cores`.

#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdarg>
#include <cstring>
#include <fstream>
#include <future>
#include <utility>

#include "../runtime.h"
#include "cores.h"
#include "tilefwk/aicpu_common.h"

namespace launcher {
namespace {

namespace fwk = npu::tile_fwk;

// The wheel has no headers for these three.
struct CpuArguments {
  void *control_flow_cache, *tensors, *outputs;
  char* workspace;
  void* tiling;
  struct Program* program;
  void *communicators, *costs;
  Cores* cores;
  std::uint64_t others[16], inputs, results;  // the tensors follow
};

struct Program {
  DeviceArgs device;
  std::uint64_t workspace_bytes, others[5];
  Budget budget;
};

struct Binary {
  std::uint64_t kind;
  const char* data;
  std::uint64_t bytes;
};

// What Python has said of the launch that PyPTO is making.
struct Announced {
  std::vector<core::Span> arguments;
  unsigned seed;
};

using Block = std::vector<std::uint64_t>;

Announced announced;
std::vector<Block> for_the_cpu;  // the control flow's arguments, then the scheduler's
const char* (*build)(const char* binary);
void (*report)(const char* fault);
std::atomic<std::int64_t> allocated = 0;

template <class Function>
Function* symbol(const char* name, void* library = RTLD_DEFAULT) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

// PyPTO appends each batch to a file in the folder of its latest compilation.
TaskGraph latest_batch() {
  static std::string path;
  static std::ifstream file;
  void* configuration = symbol<void*()>("_ZN3npu8tile_fwk13ConfigManager8InstanceEv")();
  const auto folder =
      symbol<const char**(void*)>("_ZN3npu8tile_fwk13ConfigManager12LogTopFolderEv");
  if (const std::string now = *folder(configuration); now != path) {
    file = std::ifstream((path = now) + "/dyn_topo.txt");
  }
  file.clear();
  return TaskGraph(file);
}

void inspect(Cores* cores, void*, fwk::DeviceTask* batch) {
  cores->add_batch(*reinterpret_cast<fwk::DynFuncHeader**>(batch + 1), latest_batch());
}

constexpr std::chrono::seconds kPatience(30);

// Neither half of the program can be stopped, and each would wait for the other for ever.
[[noreturn]] void give_up(const char* why) {
  std::fprintf(stderr, "PyPTO's program for the AI CPU %s\n", why);
  std::abort();
}

void run(const Leaves& leaves, const Announced& launch, std::vector<Block> blocks) {
  auto* control = reinterpret_cast<CpuArguments*>(blocks.at(0).data());
  auto* scheduler = reinterpret_cast<CpuArguments*>(blocks.at(1).data());
  const MemoryMap memory(launch.arguments, control->workspace, control->program->budget);
  Cores cores(leaves, memory, launch.seed);
  memory.poison_workspace();
  for (CpuArguments* each : {control, scheduler})
    each->tensors = &each->inputs, each->cores = &cores;
  control->program->device.scheCpuNum = 1;  // so that tasks run one at a time
  symbol<int(decltype(inspect)*, Cores*)>("PyptoKernelCtrlServerRegisterTaskInspector")(inspect,
                                                                                        &cores);
  const auto serve = [](CpuArguments* arguments) {
    if (symbol<int(CpuArguments*)>("DynTileFwkBackendKernelServer")(arguments)) give_up("failed");
  };
  const auto control_flow = std::async(std::launch::async, serve, control);
  const auto scheduling = std::async(std::launch::async, serve, scheduler);
  for (std::int64_t seen = 0; scheduling.wait_for(kPatience) != std::future_status::ready;) {
    if (std::exchange(seen, cores.tasks_run) == cores.tasks_run) give_up("hangs");
  }
  if (const std::string fault = cores.verdict(); !fault.empty()) report(fault.c_str());
}

}  // namespace

extern "C" {

void stand_in_set_toolchain(decltype(build) builder, decltype(report) reporter) {
  build = builder, report = reporter;
}

void stand_in_announce(const core::Span* arguments, int count, unsigned seed) {
  announced = {{arguments, arguments + count}, seed};
}

std::int64_t stand_in_allocated_by_pypto() { return allocated; }

int rtRegisterAllKernel(const Binary* binary, Leaves** handle) {
  const char* path = build(std::string(binary->data, binary->bytes).c_str());
  void* library = path ? dlopen(path, RTLD_NOW) : nullptr;
  if (path && !library) report(dlerror());
  *handle = new Leaves{};
  if (library) {
    (*handle)->run = symbol<std::remove_pointer_t<decltype(Leaves::run)>>("run_leaf", library);
    (*handle)->name = symbol<std::remove_pointer_t<decltype(Leaves::name)>>("leaf_name", library);
  }
  return 0;
}

int rtAicpuKernelLaunchExWithArgs(unsigned, const char*, unsigned, const void* const* description) {
  const bool starts_the_server = !description[1];  // it has no tensors to patch in
  if (starts_the_server) return 0;
  const auto* arguments = static_cast<const CpuArguments*>(description[0]);
  const auto* tensors = reinterpret_cast<const fwk::DevTensorData*>(arguments + 1);
  const auto* end = tensors + arguments->inputs + arguments->results;
  for_the_cpu.emplace_back(reinterpret_cast<const std::uint64_t*>(arguments),
                           reinterpret_cast<const std::uint64_t*>(end));
  return 0;
}

int rtKernelLaunchWithHandleV2(Leaves* leaves, std::uint64_t, unsigned, void*, void*,
                               void* stream) {
  const auto blocks = std::exchange(for_the_cpu, {});
  if (leaves->run)
    stand_in::push(stream, [=, launch = announced] { run(*leaves, launch, blocks); });
  return 0;
}

int rtMalloc(void** memory, std::uint64_t bytes) {
  allocated += bytes;
  *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return *memory == MAP_FAILED;
}

int aclrtGetStreamResLimit(void*, int of_vector_cores, unsigned* count) {
  *count = stand_in::cube_cores() * (1 + of_vector_cores);
  return 0;
}

// Where the cores' registers lie. The scheduler's host build never touches them.
int halMemCtl(int, void*, std::size_t, std::uint64_t* address) { return !(*address = 1 << 12); }

// PyPTO's errors go to the test's output.
constexpr int kError = 3;
int dlog_getlevel() { return kError; }
int CheckLogLevel(int, int level) { return level >= kError; }
void DlogRecord(int, int, const char* format, ...) {
  std::va_list values;
  va_start(values, format);
  std::vfprintf(stderr, (format + std::string("\n")).c_str(), values);
  va_end(values);
}

#define SAME_AS(ours, theirs)                                            \
  int ours(void* a, void* b, void* c, void* d) {                         \
    return symbol<int(void*, void*, void*, void*)>(#theirs)(a, b, c, d); \
  }
SAME_AS(rtMemcpy, aclrtMemcpy)
SAME_AS(rtMemset, aclrtMemset)
SAME_AS(rtGetDevice, aclrtGetDevice)
SAME_AS(rtSetDevice, aclrtSetDevice)
SAME_AS(rtStreamCreate, aclrtCreateStream)

int rtGetLogicDevIdByUserDevId(int card, int* same) { return *same = card, 0; }

// Logging, profiling, clearing up, and PyPTO's own streams, on which nothing runs here.
#define SUCCEEDS(name) \
  std::int64_t name() { return 0; }
SUCCEEDS(aclrtSetExceptionInfoCallback)
SUCCEEDS(dlog_setlevel)
SUCCEEDS(MsprofRegisterCallback)
SUCCEEDS(MsprofSysCycleTime)
SUCCEEDS(rtDevBinaryUnRegister)
SUCCEEDS(rtFree)
SUCCEEDS(rtGetL2CacheOffset)
SUCCEEDS(rtStreamAddToModel)
SUCCEEDS(rtStreamDestroy)
SUCCEEDS(rtStreamSynchronize)

}  // extern "C"
}  // namespace launcher
