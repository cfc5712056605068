// A stand-in CUDA runtime: device memory is host memory, and one thread runs every stream.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "gpu.h"

using Lock = std::unique_lock<std::mutex>;
using Flag = std::shared_ptr<std::atomic<bool>>;

// A captured graph is its tasks in the order of their capture, which is one valid order.
struct CUgraph_st {
  std::vector<std::function<Task()>> makers;
  unsigned long long id;
  bool open = true;
};
struct CUstream_st {
  std::deque<Task> tasks;
  CUgraph_st *graph = nullptr;
};
struct CUevent_st {
  Flag reached;
  CUgraph_st *graph = nullptr;
};

namespace {
struct Block { size_t bytes; int fd; };
struct State {
  std::mutex lock;
  std::condition_variable work, progress;
  std::vector<CUstream_st *> busy;
  std::map<void *, Block> blocks;
  CUstream_st default_stream;
  bool started = false;
} &state = *new State;
thread_local int current_gpu;
thread_local bool is_programs_thread;

CUstream_st *resolve(cudaStream_t s) { return (uintptr_t)s > 2 ? s : &state.default_stream; }
CUgraph_st *capture_of(cudaStream_t s) {
  auto *graph = resolve(s)->graph;
  return graph && graph->open ? graph : nullptr;
}

void gpu_thread() {
  pthread_setname_np(pthread_self(), "stand-in-gpu");
  for (;;) {
    Lock held(state.lock);
    state.work.wait(held, [] { return !state.busy.empty(); });
    bool moved = false;
    for (size_t i = 0; i < state.busy.size(); i++) {
      auto *stream = state.busy[i];
      Task &task = stream->tasks.front();
      held.unlock();
      Turn turn = task();
      held.lock();
      moved |= turn != Turn::Blocked;
      if (turn != Turn::Done) continue;
      stream->tasks.pop_front();
      if (stream->tasks.empty()) state.busy.erase(state.busy.begin() + long(i--));
      state.progress.notify_all();
    }
    held.unlock();
    if (!moved) sched_yield();
  }
}

void push(cudaStream_t s, Task task) {
  Lock held(state.lock);
  if (!state.started) std::thread(gpu_thread).detach();
  state.started = true;
  auto *stream = resolve(s);
  if (stream->tasks.empty()) state.busy.push_back(stream);
  stream->tasks.push_back(std::move(task));
  state.work.notify_one();
}

void launch(cudaStream_t s, const std::function<Task()> &maker) {
  if (auto *graph = capture_of(s)) graph->makers.push_back(maker);
  else push(s, maker());
}

std::function<Task()> host_call(cudaHostFn_t call, void *data) {
  return [=]() -> Task { return [=] { call(data); return Turn::Done; }; };
}

template <class Test> cudaError_t await(Test test) {
  Lock held(state.lock);
  state.progress.wait(held, test);
  return cudaSuccess;
}

cudaError_t map_block(void **out, size_t bytes, int fd) {
  *out = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (*out == MAP_FAILED) return cudaErrorMemoryAllocation;
  Lock held(state.lock);
  state.blocks[*out] = {bytes, fd};
  return cudaSuccess;
}
struct Shared { int pid; Block block; };

CUresult error_text(CUresult, const char **text) { *text = "stand-in driver"; return CUDA_SUCCESS; }
CUresult device_get(CUdevice *gpu, int index) { *gpu = index; return CUDA_SUCCESS; }
CUresult device_attribute(int *value, CUdevice_attribute, CUdevice) { *value = 0; return CUDA_SUCCESS; }
CUresult context_get(CUcontext *out) {
  static char one_for_each_gpu[64];
  *out = (CUcontext)&one_for_each_gpu[current_gpu];
  return CUDA_SUCCESS;
}
CUresult context_device(CUdevice *gpu) { *gpu = current_gpu; return CUDA_SUCCESS; }
CUresult launch_kernel(const CUlaunchConfig *config, CUfunction, void **, void **extra) {
  std::string args((char *)extra[1], *(size_t *)extra[3]);
  launch(config->hStream, [gpu = current_gpu, args] { return make_kernel(gpu, args); });
  return CUDA_SUCCESS;
}
}  // namespace

#define OK { return cudaSuccess; }
#define DO(...) { __VA_ARGS__; return cudaSuccess; }
extern "C" {
// What nvcc's objects call as they load. The machine code that they offer is ignored.
void **__cudaRegisterFatBinary(void *) { static void *handle; return &handle; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
char __cudaInitModule() { return 0; }
int __cudaPopCallConfiguration() { return cudaErrorNotSupported; }
cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t) { return cudaErrorNotSupported; }

cudaError_t cudaGetDriverEntryPoint(const char *name, void **out, unsigned long long, cudaDriverEntryPointQueryResult *found) {
  const std::map<std::string, void *> offered = {
      {"cuGetErrorString", (void *)error_text}, {"cuGetErrorName", (void *)error_text},
      {"cuDeviceGet", (void *)device_get}, {"cuDeviceGetAttribute", (void *)device_attribute},
      {"cuCtxGetCurrent", (void *)context_get}, {"cuCtxGetDevice", (void *)context_device},
      {"cuLaunchKernelEx", (void *)launch_kernel}};
  *out = offered.count(name) ? offered.at(name) : nullptr;
  if (found) *found = *out ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) DO(*version = 12040)
cudaError_t cudaRuntimeGetVersion(int *version) DO(*version = 12040)
cudaError_t cudaGetLastError() OK
const char *cudaGetErrorString(cudaError_t) { return "stand-in runtime"; }
cudaError_t cudaGetDevice(int *gpu) DO(*gpu = current_gpu)
cudaError_t cudaSetDevice(int gpu) DO(current_gpu = gpu)
cudaError_t cudaGetDeviceCount(int *count) DO(*count = int(bus_ids().size()))
cudaError_t cudaDeviceGetPCIBusId(char *id, int room, int gpu) DO(snprintf(id, room, "%s", bus_ids().at(gpu).c_str()))
cudaError_t cudaDeviceGetByPCIBusId(int *gpu, const char *id) {
  auto ids = bus_ids();
  for (size_t i = 0; i < ids.size(); i++)
    if (!strcasecmp(ids[i].c_str(), id)) DO(*gpu = int(i))
  return cudaErrorInvalidDevice;
}
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: DO(*value = kComputeCapability)
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: DO(*value = 227 << 10)
    case cudaDevAttrGPUDirectRDMASupported: DO(*value = 1)
    default: DO(*value = 0)
  }
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *gpu, int) {
  memset(gpu, 0, offsetof(cudaDeviceProp, minor));
  strcpy(gpu->name, "stand-in");
  gpu->totalGlobalMem = 80ull << 30;
  gpu->major = kComputeCapability;
  gpu->minor = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) DO(*can = 1)
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) OK
cudaError_t cudaDeviceSetLimit(cudaLimit, size_t) OK
cudaError_t cudaDeviceSynchronize() { return await([] { return state.busy.empty(); }); }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, const void *) OK
cudaError_t cudaFuncSetAttribute(const void *, cudaFuncAttribute, int) OK
cudaError_t cudaGetFuncBySymbol(cudaFunction_t *out, const void *symbol) DO(*out = (cudaFunction_t)symbol)

// Device memory is a memfd, so that another rank of the same host can map it.
cudaError_t cudaMalloc(void **out, size_t bytes) {
  int fd = memfd_create("stand-in-gpu", MFD_CLOEXEC);
  if (fd < 0 || ftruncate(fd, off_t(bytes + 1))) return cudaErrorMemoryAllocation;
  return map_block(out, bytes + 1, fd);
}
cudaError_t cudaFree(void *start) {
  Lock held(state.lock);
  if (auto found = state.blocks.extract(start)) {
    munmap(start, found.mapped().bytes);
    if (found.mapped().fd >= 0) close(found.mapped().fd);
  }
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void **out, size_t bytes, unsigned) DO(*out = aligned_alloc(4096, (bytes + 4095) & ~4095ul))
cudaError_t cudaFreeHost(void *start) DO(free(start))
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *out, void *start) {
  Lock held(state.lock);
  Shared shared{getpid(), state.blocks.at(start)};
  DO(memcpy(out, &shared, sizeof shared))
}
cudaError_t cudaIpcOpenMemHandle(void **out, cudaIpcMemHandle_t handle, unsigned) {
  Shared shared;
  memcpy(&shared, &handle, sizeof shared);
  auto path = "/proc/" + std::to_string(shared.pid) + "/fd/" + std::to_string(shared.block.fd);
  return map_block(out, shared.block.bytes, open(path.c_str(), O_RDWR | O_CLOEXEC));
}
cudaError_t cudaIpcCloseMemHandle(void *start) { return cudaFree(start); }
cudaError_t cudaMallocFromPoolAsync(void **out, size_t bytes, cudaMemPool_t, cudaStream_t) { return cudaMalloc(out, bytes); }
cudaError_t cudaMallocAsync(void **out, size_t bytes, cudaStream_t) { return cudaMalloc(out, bytes); }
cudaError_t cudaFreeAsync(void *start, cudaStream_t) { return cudaFree(start); }
cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const cudaMemPoolProps *) DO(*pool = (cudaMemPool_t)1)
cudaError_t cudaMemPoolDestroy(cudaMemPool_t) OK
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void *) OK
cudaError_t cudaHostRegister(void *, size_t, unsigned) OK
cudaError_t cudaHostUnregister(void *) OK
cudaError_t cudaHostGetDevicePointer(void **out, void *start, unsigned) DO(*out = start)
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *out, const void *start)
    DO(*out = {cudaMemoryTypeDevice, current_gpu, (void *)start, nullptr})
// Copies happen at once: NCCL hands over addresses on its stack.
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind) DO(memmove(to, from, bytes))
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t) DO(memmove(to, from, bytes))
cudaError_t cudaMemset(void *to, int value, size_t bytes) DO(memset(to, value, bytes))
cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t) DO(memset(to, value, bytes))

// NCCL spins for its service thread's answers, as on a host with CPUs to spare. Here each would take two time slices.
ssize_t __real_recv(int, void *, size_t, int);
ssize_t __wrap_recv(int socket, void *to, size_t bytes, int flags) {
  ssize_t received = __real_recv(socket, to, bytes, flags);
  if (received < 0 && is_programs_thread) sched_yield();
  return received;
}

cudaError_t cudaStreamCreate(cudaStream_t *out) DO(is_programs_thread = true; *out = new CUstream_st)
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *out, unsigned) DO(*out = new CUstream_st)
cudaError_t cudaStreamDestroy(cudaStream_t) OK
cudaError_t cudaStreamGetId(cudaStream_t s, unsigned long long *id) DO(*id = (uintptr_t)s)
cudaError_t cudaStreamSynchronize(cudaStream_t s) { return await([=] { return resolve(s)->tasks.empty(); }); }
cudaError_t cudaLaunchHostFunc(cudaStream_t s, cudaHostFn_t call, void *data)
    DO(launch(s, host_call(call, data)))
// Not CUDA's: a kernel that keeps the stream busy for this long.
cudaError_t standInCompute(cudaStream_t s, uint64_t ns) {
  using Clock = std::chrono::steady_clock;
  DO(push(s, [ns, end = Clock::time_point()]() mutable {
    if (end == Clock::time_point()) end = Clock::now() + std::chrono::nanoseconds(ns);
    return Clock::now() < end ? Turn::Blocked : Turn::Done;
  }))
}
cudaError_t cudaEventCreate(cudaEvent_t *out) DO(*out = new CUevent_st)
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned) DO(*out = new CUevent_st)
cudaError_t cudaEventDestroy(cudaEvent_t event) DO(delete event)
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t s) {
  event->reached = nullptr;
  if ((event->graph = capture_of(s))) return cudaSuccess;
  if (Lock held(state.lock); resolve(s)->tasks.empty()) return cudaSuccess;
  Flag flag = event->reached = std::make_shared<std::atomic<bool>>(false);
  DO(push(s, [flag] { *flag = true; return Turn::Done; }))
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return !event->reached || *event->reached ? cudaSuccess : cudaErrorNotReady; }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return await([=] { return cudaEventQuery(event) == cudaSuccess; }); }
cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t event, unsigned) {
  if (event->graph && event->graph->open) DO(resolve(s)->graph = event->graph)
  if (Flag flag = event->reached; flag && !*flag && !capture_of(s))
    push(s, [flag] { return *flag ? Turn::Done : Turn::Blocked; });
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *) OK
cudaError_t cudaStreamBeginCapture(cudaStream_t s, cudaStreamCaptureMode) {
  static std::atomic<unsigned long long> count;
  DO(resolve(s)->graph = new CUgraph_st{{}, ++count})
}
cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t *out) DO(*out = capture_of(s), (*out)->open = false)
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t s)
    DO(for (auto &maker : ((cudaGraph_t)graph)->makers) push(s, maker()))
cudaError_t cudaStreamIsCapturing(cudaStream_t s, cudaStreamCaptureStatus *status)
    DO(*status = capture_of(s) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone)
cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t s, cudaStreamCaptureStatus *status, unsigned long long *id,
                                        cudaGraph_t *graph, const cudaGraphNode_t **nodes, size_t *count) {
  if (graph) *graph = capture_of(s);
  if (id && capture_of(s)) *id = capture_of(s)->id;
  if (nodes) *nodes = nullptr;
  if (count) *count = 0;
  return cudaStreamIsCapturing(s, status);
}
cudaError_t cudaStreamGetCaptureInfo_v3(cudaStream_t s, cudaStreamCaptureStatus *status, unsigned long long *id, cudaGraph_t *graph,
                                        const cudaGraphNode_t **nodes, const cudaGraphEdgeData **, size_t *count) {
  return cudaStreamGetCaptureInfo_v2(s, status, id, graph, nodes, count);
}
cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t, cudaGraphNode_t *, size_t, unsigned) OK
cudaError_t cudaStreamUpdateCaptureDependencies_v2(cudaStream_t, cudaGraphNode_t *, const cudaGraphEdgeData *, size_t, unsigned) OK
cudaError_t cudaGraphAddDependencies(cudaGraph_t, const cudaGraphNode_t *, const cudaGraphNode_t *, size_t) OK
cudaError_t cudaGraphAddDependencies_v2(cudaGraph_t, const cudaGraphNode_t *, const cudaGraphNode_t *, const cudaGraphEdgeData *, size_t) OK
cudaError_t cudaGraphAddEventRecordNode(cudaGraphNode_t *, cudaGraph_t, const cudaGraphNode_t *, size_t, cudaEvent_t) OK
cudaError_t cudaGraphAddEventWaitNode(cudaGraphNode_t *, cudaGraph_t, const cudaGraphNode_t *, size_t, cudaEvent_t) OK
cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t *, cudaGraph_t, const cudaGraphNode_t *, size_t, const cudaKernelNodeParams *) {
  return cudaErrorNotSupported;
}
cudaError_t cudaGraphAddHostNode(cudaGraphNode_t *, cudaGraph_t graph, const cudaGraphNode_t *, size_t, const cudaHostNodeParams *node)
    DO(graph->makers.emplace_back(host_call(node->fn, node->userData)))
// A graph's destructors run when the graph is destroyed, which NCCL's teardown waits for. Each
// rank's thread has one graph.
static thread_local std::vector<std::pair<cudaHostFn_t, void *>> destructors;
cudaError_t cudaUserObjectCreate(cudaUserObject_t *, void *data, cudaHostFn_t call, unsigned, unsigned) DO(destructors.emplace_back(call, data))
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) OK
cudaError_t cudaGraphDestroy(cudaGraph_t) DO(for (auto [call, data] : destructors) call(data); destructors.clear())
}
