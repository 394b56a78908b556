// Runs a grid on the host: blocks on separate OS threads, and a block's threads one at a time.
#include "device.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <random>
#include <thread>

thread_local Dim threadIdx, blockIdx, blockDim, gridDim;

namespace {

// With more than one, ThreadSanitizer sees any race between their blocks.
constexpr unsigned OS_THREADS = 4;
constexpr size_t STACK_BYTES = 16 << 10;

[[noreturn]] void fail(const char* why) {
    fprintf(stderr, "stand-in driver: %s\n", why);
    abort();
}

std::vector<unsigned> shuffled(unsigned count, std::minstd_rand& random) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    return order;
}

struct Barrier {
    unsigned arrived = 0, round = 0;
};

struct Warp {
    Barrier barrier;
    // Rounds alternate, so that a fast lane cannot overwrite what a slow one has yet to read.
    uint64_t values[2][32];
};

struct Fiber {
    ucontext_t context;
    // Set while the thread waits for `awaited_round` to end.
    const Barrier* awaited = nullptr;
    unsigned awaited_round = 0;
    bool done = false;
};

struct Block;
thread_local Block* block;

// A block of cooperating threads, each on a fiber.
struct Block {
    const Kernel& kernel;
    const void* args;
    std::vector<Fiber> fibers{blockDim.x};
    std::vector<Warp> warps{(blockDim.x + 31) / 32};
    Barrier barrier{};
    ucontext_t scheduler{};

    static void enter() {
        block->kernel.run_thread(block->args);
        block->fibers[threadIdx.x].done = true;
    }

    static void prepare(ucontext_t& context, char* stack) {
        getcontext(&context);
        context.uc_stack = {stack, 0, STACK_BYTES};
        context.uc_link = &block->scheduler;
        makecontext(&context, enter, 0);
    }

    void run(const std::vector<unsigned>& order, char* stacks) {
        block = this;
        for (unsigned thread : order) prepare(fibers[thread].context, stacks + thread * STACK_BYTES);
        for (size_t left = order.size(); left > 0;) {
            bool progressed = false;
            for (unsigned thread : order) {
                Fiber& fiber = fibers[thread];
                if (fiber.done || (fiber.awaited && fiber.awaited->round == fiber.awaited_round)) {
                    continue;
                }
                threadIdx.x = thread;
                swapcontext(&scheduler, &fiber.context);
                progressed = true;
                left -= fiber.done;
            }
            if (!progressed) fail("some threads never reach a barrier or warp call");
        }
        block = nullptr;
    }

    void meet(Barrier& at, unsigned threads) {
        if (++at.arrived == threads) {
            at = {0, at.round + 1};
            return;
        }
        Fiber& fiber = fibers[threadIdx.x];
        fiber.awaited = &at;
        fiber.awaited_round = at.round;
        swapcontext(&fiber.context, &scheduler);
    }
};

Block& cooperating_block() {
    if (!block) fail("a kernel with a barrier or warp call must be listed as Cooperating");
    return *block;
}

void run_block(const Kernel& kernel, const void* args, std::minstd_rand& random) {
    const auto order = shuffled(blockDim.x, random);
    if (kernel.threads == Threads::Cooperating) {
        const std::unique_ptr<char[]> stacks(new char[blockDim.x * STACK_BYTES]);
        return Block{kernel, args}.run(order, stacks.get());
    }
    for (unsigned thread : order) {
        threadIdx.x = thread;
        kernel.run_thread(args);
    }
}

}  // namespace

void __syncthreads() {
    Block& block = cooperating_block();
    block.meet(block.barrier, blockDim.x);
}

uint64_t exchange_in_warp(uint64_t value, unsigned lane) {
    Warp& warp = cooperating_block().warps[threadIdx.x / 32];
    uint64_t* values = warp.values[warp.barrier.round % 2];
    values[threadIdx.x % 32] = value;
    block->meet(warp.barrier, 32);
    return values[lane];
}

void run_grid(const Kernel& kernel, const void* args, unsigned blocks, unsigned block_threads) {
    static thread_local std::minstd_rand seeds;
    const auto order = shuffled(blocks, seeds);
    std::vector<std::thread> workers;
    for (unsigned worker = 0; worker < std::min(blocks, OS_THREADS); worker++) {
        workers.emplace_back([&, worker, seed = seeds()] {
            std::minstd_rand random(seed + 1);
            gridDim.x = blocks;
            blockDim.x = block_threads;
            for (unsigned at = worker; at < blocks; at += OS_THREADS) {
                blockIdx.x = order[at];
                run_block(kernel, args, random);
            }
        });
    }
    for (auto& worker : workers) worker.join();
}
