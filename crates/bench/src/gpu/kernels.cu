// The GPU's side of a collective. `layout.rs` has the same structs.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 SLOTS = 8;
constexpr u32 NO_PORT = ~0u;
constexpr u32 FROM_INPUT = 1, FROM_OUTPUT = 2, STORES = 4;

struct Step {
    u64 input_at, output_at;
    u32 count, from, to, flags;
};

// The first four lead to a mailbox in mapped host memory.
struct Port {
    volatile u64 *done, *stamps;
    volatile u32 *bytes;
    const volatile u64 *allowed;
    char *slots;
    u64 stride;
    // Copies of `done` and `allowed`, which spare a read across PCIe.
    u64 next, known;
};

// A channel's account of one collective, in mapped host memory.
struct alignas(128) Account {
    u64 began, waited, copied, awaited_port, sequence;
};

struct Run {
    const Step *steps;
    const u64 *first_steps;
    Port *ports;
    const u32 *input;
    u32 *output;
    volatile Account *accounts;
    const volatile u64 *cancelled;
    u64 timeout_ns, sequence;
};

#ifdef __CUDA_ARCH__
__device__ u64 timer() {
    u64 ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
}
#endif

__device__ bool await(Port &port, const Run &run, u64 since) {
    for (u32 tries = 1; port.known <= port.next; tries++) {
        port.known = *port.allowed;
        if (tries % 1024 == 0 && (*run.cancelled || timer() - since > run.timeout_ns)) {
            return false;
        }
    }
    return true;
}

__device__ u32 add(u32 one, u32 other) { return one + other; }

__device__ uint4 add(uint4 one, uint4 other) {
    return {one.x + other.x, one.y + other.y, one.z + other.z, one.w + other.w};
}

template <typename T>
__device__ void combine(const u32 *received, const u32 *own, u32 *stored, u32 *sent, u32 from, u32 to) {
    for (u32 at = from + threadIdx.x; at < to; at += blockDim.x) {
        // Another device wrote the slot, so no cache may answer for it.
        T sum = received ? __ldcv(reinterpret_cast<const T *>(received) + at) : T{};
        if (own) sum = add(sum, reinterpret_cast<const T *>(own)[at]);
        if (stored) reinterpret_cast<T *>(stored)[at] = sum;
        if (sent) reinterpret_cast<T *>(sent)[at] = sum;
    }
}

__device__ u32 *slot(const Port &port) {
    return reinterpret_cast<u32 *>(port.slots + port.next % SLOTS * port.stride);
}

__device__ void release(Port &port, u64 stamp, u32 bytes) {
    port.stamps[port.next % SLOTS] = stamp;
    port.bytes[port.next % SLOTS] = bytes;
    __threadfence_system();
    *port.done = ++port.next;
}

// A block runs one channel. Its first thread trades flags with the proxy.
extern "C" __global__ void run_steps(Run run) {
    __shared__ u32 *received, *sent;
    __shared__ u32 awaited_port;
    const bool leads = threadIdx.x == 0;
    const u64 began = timer();
    u64 now = began, taken = 0, waited = 0, copied = 0;
    if (leads) awaited_port = NO_PORT;

    for (u64 index = run.first_steps[blockIdx.x]; index < run.first_steps[blockIdx.x + 1]; index++) {
        const Step step = run.steps[index];
        if (leads) {
            if (step.from != NO_PORT && !await(run.ports[step.from], run, now)) {
                awaited_port = step.from;
            } else if (step.to != NO_PORT && !await(run.ports[step.to], run, now)) {
                awaited_port = step.to;
            }
            __threadfence_system();
            received = step.from == NO_PORT ? nullptr : slot(run.ports[step.from]);
            sent = step.to == NO_PORT ? nullptr : slot(run.ports[step.to]);
            taken = timer();
            waited += taken - now;
        }
        __syncthreads();
        if (awaited_port != NO_PORT) break;

        u32 *const place = run.output + step.output_at;
        u32 *const stored = step.flags & STORES ? place : nullptr;
        const u32 *own = step.flags & FROM_OUTPUT ? place : nullptr;
        if (step.flags & FROM_INPUT) own = run.input + step.input_at;
        if (stored || (sent && (received || own))) {
            const bool is_aligned = (reinterpret_cast<u64>(own) | reinterpret_cast<u64>(stored)) % 16 == 0;
            const u32 vectors = is_aligned ? step.count / 4 : 0;
            combine<uint4>(received, own, stored, sent, 0, vectors);
            combine<u32>(received, own, stored, sent, vectors * 4, step.count);
        }
        __threadfence_system();
        __syncthreads();

        if (leads) {
            now = timer();
            copied += now - taken;
            if (step.to != NO_PORT) release(run.ports[step.to], now, step.count * 4);
            if (step.from != NO_PORT) release(run.ports[step.from], taken, 0);
        }
    }

    if (leads) {
        volatile Account &account = run.accounts[blockIdx.x];
        account.began = began;
        account.waited = waited;
        account.copied = copied;
        account.awaited_port = awaited_port;
        __threadfence_system();
        account.sequence = run.sequence;
    }
}

struct Line {
    u32 *values;
    u64 count;
    u64 *wrong;
    u32 first, slope;
};

// Writes a ramp, or with `wrong` counts the elements that are off it.
extern "C" __global__ void follow_line(Line line) {
    const u64 stride = static_cast<u64>(gridDim.x) * blockDim.x;
    for (u64 at = static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x; at < line.count; at += stride) {
        const u32 value = line.first + static_cast<u32>(at) * line.slope;
        if (!line.wrong) {
            line.values[at] = value;
        } else if (line.values[at] != value) {
            atomicAdd(line.wrong, 1ull);
        }
    }
}

struct Echo {
    const volatile u64 *asked;
    volatile u64 *answer, *tick;
    u64 rounds, timeout_ns;
};

// Answers each of the host's questions with the timer, and then measures the timer's tick.
extern "C" __global__ void tell_time(Echo echo) {
    const u64 began = timer();
    for (u64 round = 1; round <= echo.rounds; round++) {
        while (*echo.asked < round) {
            if (timer() - began > echo.timeout_ns) return;
        }
        echo.answer[round - 1] = timer();
        __threadfence_system();
    }
    u64 tick = ~0ull;
    for (u64 last = timer(), changes = 0, tries = 0; changes < 4 && tries < 1 << 20; tries++) {
        const u64 now = timer();
        if (now != last) {
            tick = now - last < tick ? now - last : tick;
            last = now;
            changes++;
        }
    }
    *echo.tick = tick;
}
