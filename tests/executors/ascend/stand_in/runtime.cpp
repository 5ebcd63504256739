// A stand-in for CANN's runtime: two cards whose memory is the host's.
//
// Its streams are as lazy as the real ones may be: a task runs only once the host waits for it. So
// work that is out of order, or whose memory has been reused, gives wrong numbers every time.
// What is not defined here fails: see build.py.

#include "runtime.h"

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace {

constexpr int kNoContext = 107002, kNotWhileCapturing = 107027, kWouldHang = 507000;

using Flag = std::shared_ptr<bool>;

struct Work {
  std::function<void()> run;
  Flag awaited = nullptr;
};

using Task = std::shared_ptr<Work>;
using Tasks = std::vector<Task>;

thread_local int device = -1;

struct Stream {
  int card = device;
  std::deque<Task> pending;
  Tasks* graph = nullptr;    // being captured
  Tasks* group = nullptr;    // being captured, as a part of `graph`
  Tasks* updated = nullptr;  // a group whose tasks are being replaced
};

struct Event {
  Stream* stream = nullptr;
  Flag done = std::make_shared<bool>(true);
};

std::recursive_mutex lock;
std::vector<Stream*> streams;
std::map<std::uint64_t*, Stream*> writers;  // of the values that graphs wait for
std::atomic<int> waits = 0, replays = 0, captures = 0, fault = 0;
const char* chip = "Ascend910B2";
int cores = 24;
void (*run_operator)(std::int64_t) = nullptr;

int push(Stream* stream, std::function<void()> run, Flag awaited = nullptr) {
  const std::lock_guard guard(lock);
  // An update is itself in stream order. The groups here hold one operator.
  if (stream->updated) run = [target = stream->updated->front(), run] { target->run = run; };
  const Task task = std::make_shared<Work>(Work{run, awaited});
  if (stream->group) stream->group->push_back(task);
  stream->graph ? stream->graph->push_back(task) : stream->pending.push_back(task);
  return 0;
}

// Tasks call into Python, so the lock is not held while one runs.
bool step(Stream* stream) {
  std::unique_lock guard(lock);
  if (stream->pending.empty()) return false;
  const Task task = stream->pending.front();
  stream->pending.pop_front();
  guard.unlock();
  task->run();
  return true;
}

void reach(const Event& event) {
  while (!*event.done && step(event.stream)) continue;
}

// A stream of updates is as early as it may be, where the others are as late.
void run_ahead(Stream* stream) {
  const auto can_run = [&] {
    const std::lock_guard guard(lock);
    if (stream->pending.empty()) return false;
    const Flag awaited = stream->pending.front()->awaited;
    return !awaited || *awaited;
  };
  while (can_run()) step(stream);
}

int finish(Stream* stream) {
  if (stream->graph) return kNotWhileCapturing;
  ++waits;
  while (step(stream)) continue;
  return fault.exchange(0);
}

int finish_card() {
  int status = 0;
  for (Stream* stream : streams) {
    if (stream->card == device && !status) status = finish(stream);
  }
  return status;
}

int allocate(void** memory, std::size_t size) {
  if (posix_memalign(memory, 512, size)) return 207001;
  std::memset(*memory, 0xff, size);  // NaN, or -1
  return 0;
}

int create(Stream** stream) {
  const std::lock_guard guard(lock);
  streams.push_back(*stream = new Stream);
  return 0;
}

template <class T, class U>
int give(T* target, U value) {
  *target = value;
  return 0;
}

}  // namespace

void stand_in::push(void* stream, std::function<void()> work) {
  ::push(static_cast<Stream*>(stream), work);
}

int stand_in::cube_cores() { return cores; }

extern "C" {

void stand_in_set_runner(void (*run)(std::int64_t)) { run_operator = run; }
void stand_in_set_chip(const char* name, int cube_cores) {
  chip = strdup(name), cores = cube_cores;
}
int stand_in_launch(Stream* stream, std::int64_t id) {
  return push(stream, [id] { run_operator(id); });
}
int stand_in_card(Stream* stream) { return stream->card; }
int stand_in_waits() { return waits; }
int stand_in_captures() { return captures; }
int stand_in_replays() { return replays; }

int aclInit(const char*) { return 0; }
int aclFinalize() { return 0; }
void aclAppLog() {}
const char* aclGetRecentErrMsg() { return ""; }
const char* aclrtGetSocName() { return chip; }
int aclGetDeviceCapability(unsigned, int what, std::int64_t* value) {
  return give(value, what == 0 ? cores : what == 1 ? 2 * cores : 0);  // cube cores, vector cores
}
int aclrtGetDeviceCount(unsigned* count) { return give(count, 2); }
int aclrtSetDevice(int card) { return give(&device, card); }
int aclrtSetDeviceSatMode(int) { return 0; }
int aclSetCompileopt() { return 0; }
int aclrtGetSysParamOpt(int, std::int64_t* value) { return give(value, 0); }
int aclrtSetOpExecuteTimeOut() { return 0; }
int aclrtResetDevice(int) { return 0; }
int aclrtGetDevice(int* card) { return device < 0 ? kNoContext : give(card, device); }
int aclrtGetCurrentContext(std::intptr_t* context) { return give(context, device + 1); }
int aclrtSetCurrentContext(std::intptr_t context) { return give(&device, context - 1); }

int aclrtMalloc(void** memory, std::size_t size) { return allocate(memory, size); }
int aclrtMallocAlign32(void** memory, std::size_t size) { return allocate(memory, size); }
int aclrtMallocHost(void** memory, std::size_t size) { return allocate(memory, size); }
// Memory is never given back, so that a late task corrupts numbers and not the test's process.
int aclrtFree(void*) { return 0; }
int aclrtFreeHost(void*) { return 0; }
int aclrtGetMemInfo(int, std::size_t* free, std::size_t* total) {
  return give(free, *total = 8ul << 30);
}
int aclrtMemcpy(void* target, std::size_t, const void* source, std::size_t size) {
  std::memmove(target, source, size);
  return 0;
}
int aclrtMemset(void* target, std::size_t, int value, std::size_t size) {
  std::memset(target, value, size);
  return 0;
}
int aclrtMemcpyAsync(void* target, std::size_t, const void* source, std::size_t size, int,
                     Stream* stream) {
  return push(stream, [=] { std::memmove(target, source, size); });
}

int aclrtCreateStream(Stream** stream) { return create(stream); }
int aclrtCreateStreamWithConfig(Stream** stream) { return create(stream); }
int aclrtDestroyStream(Stream*) { return 0; }
int aclrtSynchronizeStream(Stream* stream) { return finish(stream); }
int aclrtSynchronizeStreamWithTimeout(Stream* stream) { return finish(stream); }
int aclrtSynchronizeDeviceWithTimeout() { return finish_card(); }
int aclrtSynchronizeDevice() { return finish_card(); }

int aclrtCreateEventWithFlag(Event** event) { return give(event, new Event); }
int aclrtCreateEventExWithFlag(Event** event) { return give(event, new Event); }
int aclrtDestroyEvent(Event*) { return 0; }
int aclrtRecordEvent(Event* event, Stream* stream) {
  const std::lock_guard guard(lock);
  *event = {stream, std::make_shared<bool>(false)};
  return push(stream, [done = event->done] { *done = true; });
}
int aclrtQueryEventStatus(Event* event, int* status) { return give(status, *event->done); }
int aclrtSynchronizeEvent(Event* event) {
  ++waits;
  reach(*event);
  return 0;
}
int aclrtStreamWaitEvent(Stream* stream, Event* event) {
  const std::lock_guard guard(lock);
  return push(stream, [recorded = *event] { reach(recorded); }, event->done);
}

// torch_npu makes an ExternalEvent of these two.
int aclrtValueWrite(std::uint64_t* address, std::uint64_t value, unsigned, Stream* stream) {
  const std::lock_guard guard(lock);
  if (!stream->graph) writers[address] = stream;
  return push(stream, [=] { *address = value; });
}
int aclrtValueWait(std::uint64_t* address, std::uint64_t value, unsigned, Stream* stream) {
  return push(stream, [=] {
    Stream* writer = writers[address];
    while (writer && *address != value && step(writer)) continue;
    if (*address != value) return void(fault = kWouldHang);
    run_ahead(writer);
  });
}

int aclmdlRICaptureBegin(Stream* stream, int) {
  ++captures;
  return give(&stream->graph, new Tasks);
}
int aclmdlRICaptureGetInfo(Stream* stream, int* status, Tasks** graph) {
  if (graph) *graph = stream->graph;
  return give(status, stream->graph != nullptr);
}
int aclmdlRICaptureEnd(Stream* stream, Tasks** graph) {
  *graph = stream->graph;
  return give(&stream->graph, nullptr);
}
int aclmdlRICaptureThreadExchangeMode(int*) { return 0; }
int aclmdlRIExecuteAsync(Tasks* graph, Stream* stream) {
  ++replays;
  for (const Task& task : *graph) push(stream, [task] { task->run(); });
  return 0;
}
int aclmdlRIDestroy(Tasks*) { return 0; }
int aclmdlRICaptureTaskGrpBegin(Stream* stream) { return give(&stream->group, new Tasks); }
int aclmdlRICaptureTaskGrpEnd(Stream* stream, Tasks** group) {
  *group = stream->group;
  return give(&stream->group, nullptr);
}
int aclmdlRICaptureTaskUpdateBegin(Stream* stream, Tasks* group) {
  return give(&stream->updated, group);
}
int aclmdlRICaptureTaskUpdateEnd(Stream* stream) { return give(&stream->updated, nullptr); }

}  // extern "C"
