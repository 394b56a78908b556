"""Time the capture of one step in PyTorch, on the states of benches/capture.rs.

"staged" is how SGLang captures: a copy for each layer, then int32 rows to the host and a scatter
there. It checks and counts nothing. "fused" does the kernel's work in as few calls as we could
find, and is the one that a graph captures.
"""

from dataclasses import dataclass

import torch
from timing import choose_device, median_us, report, time_graph

PAGE = 64


@dataclass
class State:
    name: str
    layers: int
    k: int
    limit: int
    tokens: int
    pool: int
    samples: int

    @property
    def is_experts(self) -> bool:
        return self.name.startswith("experts")


STATES = [
    State("experts, 256 tokens", 58, 8, 256, 256, 1 << 18, 21),
    State("experts, 8192 tokens", 58, 8, 256, 8192, 1 << 18, 21),
    State("indexer, 256 tokens", 61, 2048, 1 << 15, 256, 2048, 5),
]
LARGE_STATE = State("indexer, 8192 tokens", 61, 2048, 1 << 15, 8192, 8192, 3)


def time_staged(state: State, layers: list[torch.Tensor], slots: torch.Tensor) -> float:
    row, is_cuda = (state.layers, state.k), slots.is_cuda
    staging = torch.zeros(state.tokens, *row, dtype=torch.int32, device=slots.device)
    copied = torch.zeros_like(staging, device="cpu", pin_memory=True) if is_cuda else staging
    store = torch.zeros(PAGE + state.pool, *row, dtype=torch.int32)
    host_slots = slots.cpu()

    def step() -> None:
        for layer, ids in enumerate(layers):
            staging[:, layer] = ids
        store[host_slots] = copied.copy_(staging)

    us = median_us(step, state.samples)
    if not torch.equal(store[host_slots[-1]], torch.stack([ids[-1] for ids in layers]).cpu()):
        raise SystemExit("the staged capture stored a wrong row")
    return us


def time_fused(state: State, layers: list[torch.Tensor], slots: torch.Tensor) -> dict[str, float]:
    device, row = slots.device, (state.layers, state.k)
    dtype = torch.uint8 if state.is_experts else torch.int16
    rows = torch.zeros(state.tokens, *row, dtype=dtype, device=device)
    host_store = torch.zeros(PAGE + state.pool, *row, dtype=dtype)
    device_store = host_store.to(device) if state.is_experts else None
    copied = torch.zeros_like(rows, device="cpu", pin_memory=True) if slots.is_cuda else rows
    host_slots = slots.cpu()
    extremes = torch.zeros(2, dtype=torch.int32, device=device)
    load = torch.zeros(state.layers * state.limit, dtype=torch.int32, device=device)
    first_counters = torch.arange(state.layers, device=device)[:, None] * state.limit
    one = torch.ones(1, dtype=torch.int32, device=device)

    def narrow() -> None:
        ids = torch.stack(layers, dim=1)
        extremes.copy_(torch.stack(torch.aminmax(ids)))
        rows.copy_(ids)
        if state.is_experts:
            counters = (ids + first_counters).flatten()
            load.zero_().scatter_add_(0, counters, one.expand(len(counters)))

    def step() -> None:
        narrow()
        host_store[host_slots] = copied.copy_(rows)
        low, high = extremes.tolist()
        if low < 0 or high >= state.limit:
            raise SystemExit("the fused capture met an invalid value")

    def keep_on_device() -> None:
        narrow()
        if device_store is not None:
            device_store.index_copy_(0, slots, rows)

    times = {"pytorch fused, copy and host store": median_us(step, state.samples)}
    last_row = torch.stack([ids[-1] for ids in layers]).cpu()
    counted = state.tokens * state.layers * state.k if state.is_experts else 0
    if not torch.equal(host_store[host_slots[-1]].int(), last_row) or int(load.sum()) != counted:
        raise SystemExit("the fused capture stored a wrong row or load")
    # A graph's first launch must not be its kernels' first.
    keep_on_device()
    return times | time_graph(keep_on_device, state.samples) if slots.is_cuda else times


def main() -> None:
    device = choose_device(__doc__)
    for state in [*STATES, LARGE_STATE] if device == "cuda" else STATES:
        shape = (state.layers, state.tokens, state.k)
        layers = list(torch.randint(state.limit, shape, dtype=torch.int32, device=device))
        slots = PAGE + torch.arange(state.tokens, device=device) * 0x9E3779B1 % state.pool
        times = {"pytorch staged, copy and host store": time_staged(state, layers, slots)}
        report(state.name, device, times | time_fused(state, layers, slots))


if __name__ == "__main__":
    main()
