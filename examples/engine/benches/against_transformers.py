#!/usr/bin/env python3
"""Time the engine and transformers' batched `generate` on chats that share a system prompt.

Both run the same token ids, greedily, in float32, on the same number of threads. Loading is not
timed. It needs torch and transformers, and an engine that `cargo engine` has built.
"""

import argparse
import json
import os
import random
import re
import resource
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

ENGINE = Path(__file__).resolve().parents[3] / "target/engine/engine"
GOODS = ["rope", "tea", "nails", "salt", "paint", "wool", "soap", "flour", "glass", "ink"]


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    outputs: list[list[int]]


def make_prompts(tokenizer: Any, chats: int, system_tokens: int) -> list[list[int]]:
    draw = random.Random(1)
    stock = " ".join(
        f"Shelf {shelf} holds {draw.randint(2, 99)} boxes of {draw.choice(GOODS)}."
        for shelf in range(1, system_tokens)
    )
    ids = tokenizer.encode(f"You keep a warehouse. {stock}", add_special_tokens=False)
    system = {"role": "system", "content": tokenizer.decode(ids[:system_tokens])}
    questions = [f"Shelf {chat + 1}: what is on it, and what is that for?" for chat in range(chats)]
    return tokenizer.apply_chat_template(
        [[system, {"role": "user", "content": question}] for question in questions],
        add_generation_prompt=True,
        return_dict=False,
    )


def run_engine(
    args: argparse.Namespace, prompts: list[list[int]], tokens: int
) -> tuple[Timing, str]:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    options = ["--model", args.model, "--max-new-tokens", str(tokens), "--ignore-eos", "--json"]
    result = subprocess.run(
        [args.engine, *options, "--input", "-"],
        input="\n".join(json.dumps({"input_ids": prompt}) for prompt in prompts),
        env=os.environ | {"RAYON_NUM_THREADS": str(args.threads)},
        capture_output=True,
        text=True,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    closing = re.search(r"\d+ tokens in ([\d.]+) s.*", result.stderr)
    if closing is None:
        raise SystemExit(result.stderr)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    outputs = [json.loads(line)["output_ids"] for line in result.stdout.splitlines()]
    return Timing(float(closing[1]), cpu_seconds, outputs), closing[0]


@torch.inference_mode()
def run_transformers(model: Any, tokenizer: Any, prompts: list[list[int]], tokens: int) -> Timing:
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    started, cpu_started = time.perf_counter(), time.process_time()
    sequences = model.generate(**batch, max_new_tokens=tokens, do_sample=False)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    return Timing(seconds, cpu_seconds, sequences[:, batch.input_ids.shape[1] :].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=32)
    parser.add_argument("--system-tokens", type=int, default=1000)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--engine", type=Path, default=ENGINE)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    prompts = make_prompts(tokenizer, args.chats, args.system_tokens)

    loading, _ = run_engine(args, [prompts[0][:1]], 1)
    ours, closing = run_engine(args, prompts, args.new_tokens)
    ours = ours._replace(cpu_seconds=ours.cpu_seconds - loading.cpu_seconds)
    run_transformers(model, tokenizer, [prompts[0][:8]], 2)
    peer = run_transformers(model, tokenizer, prompts, args.new_tokens)

    lengths = sorted(map(len, prompts))
    print(f"{args.chats} prompts of {lengths[0]} to {lengths[-1]} tokens; threads: {args.threads}")
    print(f"engine: {closing}")
    for name, timing in ("engine", ours), (f"transformers {transformers.__version__}", peer):
        tokens = sum(map(len, timing.outputs))
        print(f"{name}: {tokens} tokens in {timing.seconds:.1f} s, {timing.cpu_seconds:.1f} CPU s")
    equal = sum(a == b for a, b in zip(ours.outputs, peer.outputs, strict=True))
    print(
        f"{peer.seconds / ours.seconds:.1f}x by the clock, "
        f"{peer.cpu_seconds / ours.cpu_seconds:.1f}x by CPU time; {equal} equal replies"
    )


if __name__ == "__main__":
    main()
