// What every kernel file uses. NVRTC has no <stdint.h>.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;

// `BLOCK_THREADS` in src/cuda/kernel.rs launches with this many.
constexpr u32 BLOCK_THREADS = 256;
constexpr u32 WARP_LANES = 32;

#define KERNEL extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void

// 64 bits wide, so that a grid-stride loop cannot wrap.
__device__ inline u64 thread_index() { return u64(blockIdx.x) * BLOCK_THREADS + threadIdx.x; }
__device__ inline u64 grid_threads() { return u64(gridDim.x) * BLOCK_THREADS; }
