"""Time the page table audit in PyTorch, on the states of benches/ownership.rs.

It finds the same seven kinds of fault, with fixed shapes and one read at the end, so a graph can
capture it. It does less than the kernel: it counts, names no page or row, and uploads nothing.
"""

from dataclasses import dataclass

import torch
from timing import choose_device, median_us, report, time_graph

KINDS = ["double_free", "use_after_free", "two_owners", "out_of_range", "zero", "mismatch", "lost"]
STATES = [
    ("1M tokens, page 1", 1 << 20, 1, 0),
    ("1M tokens, page 64", 1 << 14, 64, 0),
    ("4M tokens, page 64, cached", 1 << 16, 64, 50_000),
]
FREE, CACHED, PRIVATE, SHARED = range(4)


@dataclass
class State:
    """A pool's lists, and a table cut to its longest row."""

    total: int
    free: torch.Tensor
    cached: torch.Tensor
    table: torch.Tensor
    expected: torch.Tensor
    shared: int
    entries: torch.Tensor


def build(total: int, page_tokens: int, cached_pages: int, device: str) -> State:
    order = torch.randperm(total, generator=torch.Generator().manual_seed(0)).int() + 1
    shared = min(cached_pages, 1024 // page_tokens)
    entries = [-(-(2048 + request * 997 % 2048) // page_tokens) for request in range(256)]
    sizes = [cached_pages, *(count - shared for count in entries)]
    cached, *private, free = order.split([*sizes, total - sum(sizes)])
    rows = [torch.cat((cached[:shared], pages)) for pages in private]
    table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
    lengths = torch.tensor(entries, device=device)
    return State(total, free.to(device), cached.to(device), table, table.clone(), shared, lengths)


def audit(state: State) -> torch.Tensor:
    """Count each of KINDS."""
    device = state.table.device
    columns = torch.arange(state.table.shape[1], device=device)
    live = columns < state.entries[:, None]
    # Bin 0 takes id 0, and the last bin takes every id that is out of range.
    counts = torch.zeros(4, state.total + 2, dtype=torch.int32, device=device)
    for way, ids, weights in (
        (FREE, state.free, torch.ones_like(state.free)),
        (CACHED, state.cached, torch.ones_like(state.cached)),
        (SHARED, state.table[:, : state.shared], live[:, : state.shared]),
        (PRIVATE, state.table[:, state.shared :], live[:, state.shared :]),
    ):
        bins = ids.clamp(-1, state.total + 1).flatten().long() % (state.total + 2)
        counts[way].scatter_add_(0, bins, weights.flatten().int())
    free, cached, private, shared = counts[:, 1:-1]
    held = cached + private
    faults = (
        free > 1,
        (free > 0) & (held + shared > 0),
        (held > 1) | ((private > 0) & (shared > 0)),
        counts[:, -1],
        counts[:, 0],
        ((state.table != state.expected) & live).any(dim=1),
        free + held == 0,
    )
    return torch.stack([fault.sum() for fault in faults])


def check_planted_faults(state: State) -> None:
    """A baseline that missed faults would be fast for the wrong reason."""

    def expect(*wanted: str) -> None:
        counts = zip(KINDS, audit(state).tolist(), strict=True)
        found = {kind for kind, count in counts if count}
        if found != set(wanted):
            raise SystemExit(f"the PyTorch audit found {sorted(found)}, not {sorted(wanted)}")

    for page, kind in (
        (int(state.free[0]), "use_after_free"),
        (int(state.table[1, state.shared]), "two_owners"),
        (-1, "out_of_range"),
        (0, "zero"),
    ):
        state.table[0, state.shared] = page
        expect(kind, "mismatch", "lost")
    state.table.copy_(state.expected)
    free, state.free = state.free, torch.cat((state.free, state.free[:1]))
    expect("double_free")
    state.free = free
    expect()


def time_state(state: State) -> dict[str, float]:
    counts = audit(state)
    times = {"pytorch": median_us(lambda: audit(state).tolist(), 21)}
    if state.table.is_cuda:
        times |= time_graph(lambda: counts.copy_(audit(state)), 15)
    if counts.any():
        raise SystemExit("the PyTorch audit found a fault in a healthy state")
    return times


def main() -> None:
    device = choose_device(__doc__)
    for name, total, page_tokens, cached_pages in STATES:
        state = build(total, page_tokens, cached_pages, device)
        check_planted_faults(state)
        report(name, device, time_state(state))


if __name__ == "__main__":
    main()
