"""The tasks of workload.rs, with PyTorch. The one argument is the task, as JSON."""

import json
import os
import sys
import time
from collections.abc import Callable

STEP_MIB = 32
ALLOCATORS = {
    "Plain": "",
    "Pool": "backend:cudaMallocAsync",
    "Virtual": "expandable_segments:True",
}
TASK = json.loads(sys.argv[1])
# PyTorch reads this when it is imported.
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS[TASK.get("allocator", "Plain")]

import torch


def fill() -> "list[float]":
    blocks: list[object] = []
    try:
        while len(blocks) * STEP_MIB < TASK["most_mib"]:
            blocks.append(torch.empty(STEP_MIB << 20, dtype=torch.uint8, device="cuda"))
    except torch.cuda.OutOfMemoryError:
        pass
    return [torch.cuda.mem_get_info()[1] >> 20, len(blocks) * STEP_MIB]


def load() -> "list[float]":
    start, launches = time.monotonic(), 0
    while time.monotonic() - start < TASK["seconds"]:
        torch.mm(matrix, matrix, out=product)
        launches += 1
    torch.cuda.synchronize()
    return [launches / (time.monotonic() - start)]


def launch() -> "list[float]":
    batch, best = 200, float("inf")
    for _ in range(100):
        start = time.perf_counter()
        for _ in range(batch):
            number.add_(1)
        best = min(best, time.perf_counter() - start)
        torch.cuda.synchronize()
    return [best * 1e6 / batch]


tasks: "dict[str, Callable[[], list[float]]]" = {
    "fill": fill,
    "load": load,
    "launch": launch,
}
number = torch.zeros(1, device="cuda")
if TASK["task"] == "load":
    matrix = torch.rand(2048, 2048, device="cuda")
    product = matrix @ matrix
torch.cuda.synchronize()
print("ready", flush=True)
sys.stdin.read()
print(json.dumps(tasks[TASK["task"]]()))
