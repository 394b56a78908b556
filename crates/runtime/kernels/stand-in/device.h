// The part of CUDA C that the kernels use, for a host compiler.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#define __global__
#define __device__
#define __launch_bounds__(threads)
// A block runs from start to end on one OS thread.
#define __shared__ static thread_local

struct Dim {
    unsigned x;
};
extern thread_local Dim threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
// Waits for the whole warp, and returns the value that `lane` passed.
uint64_t exchange_in_warp(uint64_t value, unsigned lane);

template <class T>
T __shfl_xor_sync(unsigned /* every lane */, T value, unsigned lane_mask) {
    return T(exchange_in_warp(value, (threadIdx.x % 32) ^ lane_mask));
}

// Relaxed, like CUDA's: an atomic must not hide a race on other memory from ThreadSanitizer.
template <class T>
T atomicAdd(T* address, T value) {
    return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

template <class T>
T atomicOr(T* address, T value) {
    return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}

template <class T>
T atomicMax(T* address, T value) {
    T old = __atomic_load_n(address, __ATOMIC_RELAXED);
    while (old < value && !__atomic_compare_exchange_n(address, &old, value, true, __ATOMIC_RELAXED,
                                                       __ATOMIC_RELAXED)) {
    }
    return old;
}

// Threads that meet at barriers or warp calls each need a stack, which is slower.
enum class Threads { Independent, Cooperating };

struct Kernel {
    const char* name;
    size_t args_bytes;
    Threads threads;
    void (*run_thread)(const void* args);
};

template <class Args>
Args args_of(void (*kernel)(Args));

template <auto kernel>
Kernel describe(const char* name, Threads threads) {
    using Args = decltype(args_of(kernel));
    return {name, sizeof(Args), threads, [](const void* args) { kernel(*(const Args*)args); }};
}
#define DESCRIBE(kernel, threads) describe<kernel>(#kernel, threads)

extern const std::vector<Kernel> KERNELS;

// Runs a whole grid, with its blocks and threads in shuffled order.
void run_grid(const Kernel& kernel, const void* args, unsigned blocks, unsigned block_threads);
