// Narrows a step's top-k choices, scatters each token's row and counts expert load, in one launch.
// Its CPU twin is `narrow_and_scatter` in the capturer crate.
//
// A row is cut into pieces of up to four values of one layer. A thread keeps one piece and walks
// over tokens. A block keeps a group of neighbouring pieces, so its writes are contiguous and the
// counters of its few layers fit in shared memory.
#include "common.cuh"

namespace capture {

using u8 = unsigned char;
using u16 = unsigned short;

constexpr u32 PIECE_VALUES = 4;
// Eight layers of 512 experts. Counters beyond these are added to in device memory.
constexpr u32 BLOCK_COUNTERS = 4096;
constexpr u32 PADDING = ~0u;

// The structs below mirror those of src/cuda/capturer.rs.

struct Status {
    // The first invalid value. Each word is its inverted position above half of its bits, so both
    // maxima settle on the same value whatever the order of threads.
    u64 bad_low, bad_high;
    u64 launches;
    u64 unused;
};

struct alignas(8) Token {
    // Its place among the step's rows, or PADDING.
    u32 place;
    u32 slot;
};

// Everything that changes between steps. A graph freezes arguments, so this is in device memory.
struct Header {
    const int* const* layers;
    const Token* tokens;
    // These two are zero before a step. Without counting, `load` is null.
    Status* status;
    u32* load;
    u8* rows;
    // Rows by slot, or null.
    u8* store;
    u32 token_count, width;
};

struct Args {
    const Header* header;
    u32 layers, k, value_bytes, limit;
    int min_value;
    // A power of two, at most BLOCK_THREADS.
    u32 group_pieces;
};

// Aligned to its size, so that it moves in one instruction.
template <class T>
struct alignas(PIECE_VALUES * sizeof(T)) Piece {
    T values[PIECE_VALUES];
};

template <class T>
__device__ inline bool moves_whole(const T* at, u32 count) {
    return count == PIECE_VALUES && u64(at) % sizeof(Piece<T>) == 0;
}

__device__ inline Piece<int> read(const int* from, u32 count) {
    if (moves_whole(from, count)) return *reinterpret_cast<const Piece<int>*>(from);
    Piece<int> piece;
#pragma unroll
    for (u32 i = 0; i < PIECE_VALUES; i++) piece.values[i] = i < count ? from[i] : 0;
    return piece;
}

template <class T>
__device__ inline void write(const Piece<int>& piece, u32 count, T* to) {
    Piece<T> narrowed;
#pragma unroll
    for (u32 i = 0; i < PIECE_VALUES; i++) narrowed.values[i] = T(piece.values[i]);
    if (moves_whole(to, count)) {
        *reinterpret_cast<Piece<T>*>(to) = narrowed;
        return;
    }
#pragma unroll
    for (u32 i = 0; i < PIECE_VALUES; i++) {
        if (i < count) to[i] = narrowed.values[i];
    }
}

// A step's values fit in memory, so a position fits in 48 bits.
__device__ inline void report(Status* status, u64 position, u32 value) {
    atomicMax(&status->bad_low, (~position << 16) | (value & 0xFFFF));
    atomicMax(&status->bad_high, (~position << 16) | (value >> 16));
}

// The part of the load table that a block keeps in shared memory.
struct Counters {
    u32* shared;
    u64 first;
    u32 count;

    __device__ void add(u32* load, u64 counter) const {
        if (counter - first < count) {
            atomicAdd(&shared[counter - first], 1u);
        } else {
            atomicAdd(&load[counter], 1u);
        }
    }
};

// One thread's work: `column` onwards of `layer`, in every `stride`-th token from `token`.
template <class T>
__device__ inline void walk(const Args& args, const Header& header, const Counters& counters,
                            u32 layer, u32 column, u64 token, u32 stride) {
    const u32 count = args.k - column < PIECE_VALUES ? args.k - column : PIECE_VALUES;
    const u64 row_values = u64(args.layers) * args.k, offset = u64(layer) * args.k + column;
    const int* ids = header.layers[layer] + column;
    for (; token < header.token_count; token += stride) {
        // Padding is read too, so that neither load waits for the other.
        const Token to = header.tokens[token];
        const Piece<int> piece = read(ids + token * header.width, count);
        if (to.place == PADDING) continue;
        write(piece, count, reinterpret_cast<T*>(header.rows) + to.place * row_values + offset);
        if (header.store) {
            write(piece, count, reinterpret_cast<T*>(header.store) + to.slot * row_values + offset);
        }
#pragma unroll
        for (u32 i = 0; i < PIECE_VALUES; i++) {
            const int value = piece.values[i];
            if (i >= count) continue;
            if (value < args.min_value || value >= int(args.limit)) {
                const u64 cell = u64(layer) * header.token_count + token;
                report(header.status, cell * args.k + column + i, u32(value));
            } else if (header.load && value >= 0) {
                counters.add(header.load, u64(layer) * args.limit + value);
            }
        }
    }
}

__device__ inline u32 div_ceil(u32 a, u32 b) { return a / b + (a % b != 0); }

}  // namespace capture

KERNEL capture_step(capture::Args args) {
    using namespace capture;
    __shared__ u32 shared[BLOCK_COUNTERS];
    const Header header = *args.header;
    // A warm-up may come before the first upload.
    if (!header.status) return;
    if (thread_index() == 0) atomicAdd(&header.status->launches, 1ull);

    const u32 layer_pieces = div_ceil(args.k, PIECE_VALUES), pieces = args.layers * layer_pieces;
    const u32 groups = div_ceil(pieces, args.group_pieces);
    const u32 pass_tokens = BLOCK_THREADS / args.group_pieces;
    // As many blocks share a group's tokens as the grid has to spare, and as have work.
    const u32 passes = div_ceil(header.token_count, pass_tokens);
    const u32 spare = gridDim.x > groups ? gridDim.x / groups : 1;
    const u32 shares = spare < passes ? spare : passes;

    // A block's threads share each task, so all of them reach each barrier.
    for (u32 task = blockIdx.x; task < groups * shares; task += gridDim.x) {
        const u32 first_piece = task % groups * args.group_pieces;
        const u32 piece = first_piece + threadIdx.x % args.group_pieces;
        Counters counters{shared, u64(first_piece / layer_pieces) * args.limit, 0};
        if (header.load) {
            const u32 end_layer = div_ceil(first_piece + args.group_pieces, layer_pieces);
            const u64 end = u64(end_layer < args.layers ? end_layer : args.layers) * args.limit;
            const u64 wanted = end - counters.first;
            counters.count = wanted < BLOCK_COUNTERS ? u32(wanted) : BLOCK_COUNTERS;
            // Each thread clears the counters that it flushed for the last task.
            for (u32 at = threadIdx.x; at < counters.count; at += BLOCK_THREADS) shared[at] = 0;
            __syncthreads();
        }
        if (piece < pieces) {
            const u32 layer = piece / layer_pieces, column = piece % layer_pieces * PIECE_VALUES;
            const u32 token = task / groups * pass_tokens + threadIdx.x / args.group_pieces;
            const u32 stride = shares * pass_tokens;
            switch (args.value_bytes) {
                case 1: walk<u8>(args, header, counters, layer, column, token, stride); break;
                case 2: walk<u16>(args, header, counters, layer, column, token, stride); break;
                default: walk<int>(args, header, counters, layer, column, token, stride);
            }
        }
        if (header.load) {
            __syncthreads();
            for (u32 at = threadIdx.x; at < counters.count; at += BLOCK_THREADS) {
                if (shared[at] != 0) atomicAdd(&header.load[counters.first + at], shared[at]);
            }
        }
    }
}
