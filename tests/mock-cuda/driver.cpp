// A stand-in for libcuda and libnvrtc that runs commprobe's own kernels on the CPU, with one thread
// for each block. It checks the host's code and the kernels' logic, and nothing about a GPU.

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <vector>

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
#define __device__
#define __global__
#define __shared__

struct uint4 {
    unsigned x, y, z, w;
};
struct Dimension {
    unsigned x;
};
static thread_local Dimension blockIdx, gridDim;
static constexpr Dimension threadIdx{0}, blockDim{1};

static void __syncthreads() {}
static void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
template <typename T> static T __ldcv(const T *from) { return *from; }
// NOLINTEND(bugprone-reserved-identifier)

static void atomicAdd(unsigned long long *sum, unsigned long long more) {
    __atomic_fetch_add(sum, more, __ATOMIC_RELAXED);
}

// It has an epoch of its own, as a GPU's has. Every wait reads it, and so lets the proxy run.
static unsigned long long timer() {
    sched_yield();
    return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

#include "../../crates/bench/src/gpu/kernels.cu"

namespace {

constexpr int INVALID_VALUE = 1, NOT_FOUND = 500, NOT_READY = 600, ALREADY_REGISTERED = 712,
              NOT_SUPPORTED = 801, COMPUTE_CAPABILITY_MAJOR = 75;
constexpr std::array<char, 4> ELF{'\x7f', 'E', 'L', 'F'};

struct Allocation {
    int pid, descriptor;
    size_t bytes;
};
struct IpcHandle {
    std::array<char, 64> bytes;
};
using Launch = void (*)(unsigned, void *);

std::map<void *, Allocation> allocations;
std::map<void *, size_t> pinned;
std::vector<std::thread> blocks;
std::atomic<unsigned> running;

int finish() {
    for (auto &block : blocks) block.join();
    blocks.clear();
    return 0;
}

template <typename Argument, void (*kernel)(Argument)> void launch(unsigned count, void *given) {
    finish();
    running = count;
    for (unsigned index = 0; index < count; index++) {
        blocks.emplace_back([=, argument = *static_cast<Argument *>(given)] {
            blockIdx = {index};
            gridDim = {count};
            kernel(argument);
            running--;
        });
    }
}

int map(void **address, Allocation allocation) {
    *address = mmap(nullptr, allocation.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, allocation.descriptor, 0);
    allocations[*address] = allocation;
    return *address == MAP_FAILED ? INVALID_VALUE : 0;
}

template <typename T> int give(T *place, T value) {
    *place = value;
    return 0;
}

} // namespace

extern "C" {

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int *version) { return give(version, 12080); }
int cuDeviceGetCount(int *count) { return give(count, 2); }
int cuDeviceGet(int *device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetPCIBusId(char *, int, int) { return NOT_SUPPORTED; }
int cuDevicePrimaryCtxRetain(void **context, int) { return give<void *>(context, &blocks); }
int cuCtxSetCurrent(void *) { return 0; }
int cuCtxSynchronize() { return finish(); }
int cuStreamCreate(void **stream, unsigned) { return give<void *>(stream, &blocks); }
int cuStreamQuery(void *) { return running == 0 ? 0 : NOT_READY; }
int cuStreamSynchronize(void *) { return finish(); }

int cuDeviceGetAttribute(int *value, int attribute, int) {
    return give(value, attribute == COMPUTE_CAPABILITY_MAJOR ? 9 : 0);
}

int cuModuleLoadData(void **module, const void *image) {
    return std::memcmp(image, ELF.data(), ELF.size()) == 0 ? give<void *>(module, &blocks) : INVALID_VALUE;
}

int cuModuleGetFunction(Launch *function, void *, const char *name) {
    const std::map<std::string, Launch> kernels{{"run_steps", launch<Run, run_steps>},
                                                {"follow_line", launch<Line, follow_line>},
                                                {"tell_time", launch<Echo, tell_time>}};
    return kernels.count(name) == 0 ? NOT_FOUND : give(function, kernels.at(name));
}

int cuLaunchKernel(Launch function, unsigned count, unsigned, unsigned, unsigned, unsigned, unsigned,
                   unsigned, void *, void **arguments, void **) {
    function(count, arguments[0]);
    return 0;
}

int cuMemAlloc_v2(void **address, size_t bytes) {
    const int descriptor = memfd_create("gpu", MFD_CLOEXEC);
    if (ftruncate(descriptor, static_cast<off_t>(bytes)) != 0) return INVALID_VALUE;
    return map(address, {getpid(), descriptor, bytes});
}

int cuMemFree_v2(void *address) {
    const Allocation freed = allocations.at(address);
    allocations.erase(address);
    close(freed.descriptor);
    return munmap(address, freed.bytes);
}

int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes) {
    std::memcpy(to, from, bytes);
    return 0;
}

int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes) { return cuMemcpyHtoD_v2(to, from, bytes); }

int cuMemHostRegister_v2(void *start, size_t bytes, unsigned) {
    return pinned.emplace(start, bytes).second ? 0 : ALREADY_REGISTERED;
}

int cuMemHostUnregister(void *start) { return pinned.erase(start) == 1 ? 0 : INVALID_VALUE; }

int cuMemHostGetDevicePointer_v2(void **address, void *start, unsigned) {
    return pinned.count(start) == 0 ? INVALID_VALUE : give(address, start);
}

int cuIpcGetMemHandle(IpcHandle *handle, void *address) {
    return cuMemcpyHtoD_v2(handle, &allocations.at(address), sizeof(Allocation));
}

int cuIpcOpenMemHandle_v2(void **address, IpcHandle handle, unsigned) {
    Allocation peers{};
    std::memcpy(&peers, &handle, sizeof peers);
    const auto path = "/proc/" + std::to_string(peers.pid) + "/fd/" + std::to_string(peers.descriptor);
    peers.descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
    return map(address, peers);
}

int cuIpcCloseMemHandle(void *address) { return cuMemFree_v2(address); }

// A memfd is no dma-buf, so the NIC refuses it, and the caller must fall back.
int cuMemGetHandleForAddressRange(int *descriptor, void *address, size_t, int, unsigned long long) {
    return give(descriptor, dup(allocations.at(address).descriptor));
}

int nvrtcCreateProgram(void **program) { return give<void *>(program, &blocks); }
int nvrtcCompileProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcGetCUBINSize(void *, size_t *bytes) { return give(bytes, ELF.size()); }
int nvrtcGetCUBIN(void *, char *cubin) { return cuMemcpyHtoD_v2(cubin, ELF.data(), ELF.size()); }
int nvrtcGetProgramLogSize(void *, size_t *bytes) { return give<size_t>(bytes, 1); }
int nvrtcGetProgramLog(void *, char *log) { return give(log, '\0'); }
}
