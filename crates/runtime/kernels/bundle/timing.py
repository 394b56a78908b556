"""What the PyTorch baselines share: flags, timers, and the lines that they print."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch

Job = Callable[[], object]


def choose_device(description: str | None) -> str:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    device: str = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU")
    torch.set_num_threads(1)
    return device


def report(state: str, device: str, times: dict[str, float]) -> None:
    name = torch.cuda.get_device_name() if device == "cuda" else "cpu"
    for path, us in times.items():
        line = {"state": state, "device": name, "path": path, "us": round(us, 1)}
        print(json.dumps(line, separators=(",", ":")), flush=True)


def median_us(job: Job, samples: int) -> float:
    times = []
    for _ in range(samples + 1):
        start = time.perf_counter_ns()
        job()
        times.append((time.perf_counter_ns() - start) / 1e3)
    return statistics.median(times[1:])


def time_graph(work: Job, samples: int) -> dict[str, float]:
    """One launch of a graph of `work`, with its data in L2 and without."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    ballast = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")

    def per_launch(*jobs: Job) -> float:
        def burst() -> None:
            for job in jobs * 20:
                job()
            torch.cuda.synchronize()

        return median_us(burst, samples) / 20

    warm = per_launch(graph.replay)
    cold = per_launch(ballast.zero_, graph.replay) - per_launch(ballast.zero_)
    return {"pytorch graph, warm": warm, "pytorch graph, cold": cold}
