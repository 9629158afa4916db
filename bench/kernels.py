"""Our kernels against llama.cpp's with no server: what a pass costs, and what they do to perplexity."""

import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Annotated

import numpy as np
import typer

from evenstream_backend.engine.model import Feed
from evenstream_backend.engine.sampling import log_softmax
from evenstream_backend.llama.context import ContextOptions, LlamaContext
from evenstream_backend.llama.weights import Weights
from evenstream_backend.loading.resources import usable_cores
from evenstream_backend.models import resolve
from evenstream_backend.settings import STARTER_MODEL

NUM_SLOTS, DEPTH, BATCH, WINDOW = 32, 64, 128, 512
PASSES = {"1 stream": [1], "2 streams": [1] * 2, "8 streams": [1] * 8, "32 streams": [1] * 32, "128 of a prompt": [128]}

app = typer.Typer(add_completion=False)
Model = Annotated[str, typer.Option(help="As for `evenstream serve`.")]


def open_both(model: str) -> tuple[Weights, dict[str, LlamaContext]]:
    """Ours in a pool, and llama.cpp's as llama-server runs them. Both have flash attention."""
    path, threads, contexts = resolve(model).path, usable_cores(), {}
    for name, kernels, pool_tokens in (("ours", "auto", 4096), ("stock", "stock", None)):
        weights = Weights(path, kernels=kernels, threads=threads)
        options = ContextOptions(NUM_SLOTS, WINDOW, BATCH, BATCH, threads, True, pool_tokens=pool_tokens)
        contexts[name] = LlamaContext(weights, options)
    return weights, contexts


def read_bytes_per_s() -> float:
    """The best of five reads of a gigabyte on every core."""
    parts, seconds = np.split(np.ones((usable_cores(), 2**27 // usable_cores()), np.int64), usable_cores()), []
    with ThreadPoolExecutor(len(parts)) as threads:
        for _ in range(5):
            started_at = time.perf_counter()
            list(threads.map(np.max, parts))
            seconds.append(time.perf_counter() - started_at)
    return sum(part.nbytes for part in parts) / min(seconds)


@app.command()
def passes(model: Model = STARTER_MODEL, runs: int = 5) -> None:
    """The best time of alternating runs, and how fast our pass reads and multiplies."""
    weights, contexts = open_both(model)
    for context in contexts.values():
        context.decode([Feed(0, range(DEPTH))])
        for slot in range(1, NUM_SLOTS):
            context.restore(slot, context.save(0))
    print(f"A plain read of memory: {read_bytes_per_s() / 1e9:.1f} GB/s")
    print("| Pass | Ours, ms | Stock, ms | Weights read, GB/s | Multiply-adds, G/s |\n| --- | --- | --- | --- | --- |")
    for label, widths in PASSES.items():
        feeds = [Feed(slot, range(slot, slot + width), range(width - 1, width)) for slot, width in enumerate(widths)]
        best_s = dict.fromkeys(contexts, np.inf)
        for _ in range(runs):
            for name, context in contexts.items():
                started_at = time.perf_counter()
                context.decode(feeds)
                best_s[name] = min(best_s[name], time.perf_counter() - started_at)
                for feed in feeds:
                    context.truncate(feed.slot, DEPTH)
        # Only a token with logits meets the output matrix. The embedding is taken to be tied to that.
        head = weights.vocabulary_size * weights.width
        products = sum(widths) * (weights.num_parameters - head) + len(widths) * head
        ours_s = best_s["ours"]
        rates = f"{weights.num_bytes / ours_s / 1e9:.1f} | {products / ours_s / 1e9:.0f}"
        print(f"| {label} | {1000 * ours_s:.1f} | {1000 * best_s['stock']:.1f} | {rates} |")


@app.command()
def perplexity(model: Model = STARTER_MODEL, num_tokens: int = 10_240) -> None:
    """On Python's language reference, in windows of 512 tokens."""
    weights, contexts = open_both(model)
    tokens = weights.vocabulary.tokenize(" ".join(" ".join(topics.values()).split())[: 8 * num_tokens])
    for name, context in contexts.items():
        logprobs: list[float] = []
        for start in range(0, num_tokens, BATCH):
            if start % WINDOW == 0:
                context.truncate(0, 0)
            rows = context.decode([Feed(0, tokens[start : start + BATCH], range(BATCH))])
            logprobs += [log_softmax(row)[tokens[place]] for place, row in enumerate(rows, start + 1)]
        print(f"{name}: {np.exp(-np.mean(logprobs)):.4f} on {len(logprobs)} tokens")


if __name__ == "__main__":
    app()
