// Applies one step's changes to a dense page table.
#include "common.cuh"

namespace table {

struct Write {
    u32 cell;
    u32 page;
};

struct Scatter {
    // The host has merged writes to one cell, so their order does not matter.
    const Write* writes;
    u32* cells;
    u32 write_count;
    u32 cell_count;
};

}  // namespace table

KERNEL table_scatter(table::Scatter args) {
    for (u64 at = thread_index(); at < args.write_count; at += grid_threads()) {
        const table::Write write = args.writes[at];
        if (write.cell < args.cell_count) args.cells[write.cell] = write.page;
    }
}
