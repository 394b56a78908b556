// Audits a page table against the host's claims. Its CPU twin is src/ownership/twin.rs.
//
// ownership_mark records each way in which a page is listed, ownership_judge counts the pages whose
// marks are a fault, and ownership_blame finds the rows that hold the lowest of each kind. Every
// result is an OR, a sum or a maximum, so the order of threads cannot change it.
#include "common.cuh"

namespace ownership {

// A page's marks take one byte.
constexpr u32 FREE = 1, CACHED = 2, PRIVATE = 4, SHARED = 8, FREE_AGAIN = 16, HELD_AGAIN = 32;
constexpr u32 LANE_ENTRIES = 8;

// The order of `KINDS` in src/ownership/report.rs.
enum Kind : u32 {
    DOUBLE_FREE,
    USE_AFTER_FREE,
    TWO_OWNERS,
    OUT_OF_RANGE,
    RESERVED_ZERO,
    TABLE_MISMATCH,
    LOST,
    KINDS
};

// The structs below mirror those of src/cuda/auditor.rs.

// Minima are kept inverted, so that all zeros is an empty tally.
struct Tally {
    u64 count;
    u32 inverted_page;
    u32 has_rows;
    u32 inverted_low_row;
    u32 high_row;
};

struct RowClaim {
    u64 checksum;
    u32 row, first, shared, entries;
};

// One warp's work: up to WARP_LANES * LANE_ENTRIES live entries of one row.
struct Tile {
    u32 claim, start;
};

// Everything that changes between audits. A graph freezes arguments, so this is in device memory.
struct Header {
    const RowClaim* rows;
    const Tile* tiles;
    // The free list, then the cached ids, then the held ids.
    const u32* ids;
    // Both are zero before an audit: ownership_judge clears what it reads.
    u64* checksums;
    u32* marks;
    u32 total, row_count, tile_count, free_end, cached_end, held_end;
};

struct Args {
    const Header* header;
    Tally* tallies;
    const u32* table;
    u32 table_rows, table_width;
};

__device__ inline u32 weight(u32 column) {
    const u32 spread = (column + 1) * 0x9E3779B1u;
    return spread ^ (spread >> 15);
}

__device__ inline void count_page(const Args& args, Kind kind, u32 page) {
    atomicAdd(&args.tallies[kind].count, 1ull);
    atomicMax(&args.tallies[kind].inverted_page, ~page);
}

__device__ inline void name_row(const Args& args, u32 kind, u32 row) {
    atomicOr(&args.tallies[kind].has_rows, 1u);
    atomicMax(&args.tallies[kind].inverted_low_row, ~row);
    atomicMax(&args.tallies[kind].high_row, row);
}

// Returns the page's earlier marks, or none for a bad id.
__device__ inline u32 set_mark(const Args& args, const Header& header, u32 page, u32 mark) {
    if (page == 0 || page > header.total) {
        count_page(args, page == 0 ? RESERVED_ZERO : OUT_OF_RANGE, page);
        return 0;
    }
    const u32 shift = (page - 1) % 4 * 8;
    return atomicOr(&header.marks[(page - 1) / 4], mark << shift) >> shift;
}

// Rows may share a cached page. Any other mark that was there already is a repeat.
__device__ inline void mark_repeat(const Args& args, const Header& header, u32 page, u32 repeated) {
    if (repeated & FREE) set_mark(args, header, page, FREE_AGAIN);
    if (repeated & (CACHED | PRIVATE)) set_mark(args, header, page, HELD_AGAIN);
}

// How many of a row's live entries lie inside the table.
__device__ inline u32 present_entries(const Args& args, const RowClaim& claim) {
    if (claim.row >= args.table_rows || claim.first >= args.table_width) return 0;
    const u32 room = args.table_width - claim.first;
    return claim.entries < room ? claim.entries : room;
}

// One lane's part of a tile. It is loaded whole, so that the loads overlap.
struct LaneEntries {
    u64 start;
    u32 present;
    u32 pages[LANE_ENTRIES];

    __device__ LaneEntries(const Args& args, const RowClaim& claim, const Tile& tile)
        : start(u64(tile.start) + threadIdx.x % WARP_LANES), present(present_entries(args, claim)) {
        const u64 first_cell = u64(claim.row) * args.table_width + claim.first;
#pragma unroll
        for (u32 i = 0; i < LANE_ENTRIES; i++) {
            pages[i] = has(i) ? args.table[first_cell + entry(i)] : 0;
        }
    }

    __device__ u64 entry(u32 i) const { return start + i * WARP_LANES; }
    __device__ bool has(u32 i) const { return entry(i) < present; }
};

__device__ inline void mark_tile(const Args& args, const Header& header, const Tile tile) {
    const RowClaim claim = header.rows[tile.claim];
    const LaneEntries lane(args, claim, tile);
    u32 repeated[LANE_ENTRIES];
    u64 checksum = 0;
#pragma unroll
    for (u32 i = 0; i < LANE_ENTRIES; i++) {
        const u32 mark = lane.entry(i) < claim.shared ? SHARED : PRIVATE;
        repeated[i] = lane.has(i) ? set_mark(args, header, lane.pages[i], mark) & mark : 0;
        checksum += u64(lane.pages[i]) * weight(claim.first + u32(lane.entry(i)));
    }
#pragma unroll
    for (u32 i = 0; i < LANE_ENTRIES; i++) mark_repeat(args, header, lane.pages[i], repeated[i]);
    for (u32 distance = WARP_LANES / 2; distance > 0; distance /= 2) {
        checksum += __shfl_xor_sync(~0u, checksum, distance);
    }
    if (threadIdx.x % WARP_LANES == 0) atomicAdd(&header.checksums[tile.claim], checksum);
}

__device__ inline void judge_page(const Args& args, u32 page, u32 marks) {
    if (marks & FREE_AGAIN) count_page(args, DOUBLE_FREE, page);
    if ((marks & FREE) && (marks & (CACHED | PRIVATE | SHARED))) {
        count_page(args, USE_AFTER_FREE, page);
    }
    if ((marks & HELD_AGAIN) || ((marks & PRIVATE) && (marks & (CACHED | SHARED)))) {
        count_page(args, TWO_OWNERS, page);
    }
    if (!(marks & (FREE | CACHED | PRIVATE))) count_page(args, LOST, page);
}

}  // namespace ownership

KERNEL ownership_mark(ownership::Args args) {
    using namespace ownership;
    const Header header = *args.header;
    // A warp's lanes share one tile, so all of them reach each shuffle.
    const u64 warps = grid_threads() / WARP_LANES;
    for (u64 tile = thread_index() / WARP_LANES; tile < header.tile_count; tile += warps) {
        mark_tile(args, header, header.tiles[tile]);
    }
    for (u64 at = thread_index(); at < header.held_end; at += grid_threads()) {
        const u32 mark = at < header.free_end ? FREE : at < header.cached_end ? CACHED : PRIVATE;
        const u32 page = header.ids[at];
        mark_repeat(args, header, page, set_mark(args, header, page, mark) & mark);
    }
}

KERNEL ownership_judge(ownership::Args args) {
    using namespace ownership;
    const Header header = *args.header;
    for (u64 word = thread_index(); word * 4 < header.total; word += grid_threads()) {
        const u32 marks = header.marks[word];
        header.marks[word] = 0;
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            const u64 page = word * 4 + i + 1;
            if (page <= header.total) judge_page(args, u32(page), marks >> (i * 8));
        }
    }
    for (u64 at = thread_index(); at < header.row_count; at += grid_threads()) {
        const RowClaim claim = header.rows[at];
        const u64 checksum = header.checksums[at];
        header.checksums[at] = 0;
        if (checksum != claim.checksum || present_entries(args, claim) != claim.entries) {
            atomicAdd(&args.tallies[TABLE_MISMATCH].count, 1ull);
            name_row(args, TABLE_MISMATCH, claim.row);
        }
    }
}

KERNEL ownership_blame(ownership::Args args) {
    using namespace ownership;
    const u64 warps = grid_threads() / WARP_LANES;
    u32 kinds_found = 0;
#pragma unroll
    for (u32 kind = 0; kind < KINDS; kind++) {
        kinds_found |= u32(kind != TABLE_MISMATCH && args.tallies[kind].count != 0) << kind;
    }
    for (u32 kind = 0; kinds_found >> kind != 0; kind++) {
        if (!(kinds_found >> kind & 1)) continue;
        const Header header = *args.header;
        const u32 page = ~args.tallies[kind].inverted_page;
        for (u64 at = thread_index() / WARP_LANES; at < header.tile_count; at += warps) {
            const Tile tile = header.tiles[at];
            const RowClaim claim = header.rows[tile.claim];
            const LaneEntries lane(args, claim, tile);
#pragma unroll
            for (u32 i = 0; i < LANE_ENTRIES; i++) {
                if (lane.has(i) && lane.pages[i] == page) name_row(args, kind, claim.row);
            }
        }
    }
}
