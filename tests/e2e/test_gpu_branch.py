"""The code for GPUs, on llama.cpp's RPC backend. Set LLAMA_RPC_BUILD to the `bin` of a build with -DGGML_RPC=ON."""

import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from evenstream.v1 import inference_pb2 as pb
from tests.support import servers
from tests.support.rpc import ENDLESS, QUESTION, generate, long_prompt, read_until

BUILD = os.environ.get("LLAMA_RPC_BUILD")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BUILD, reason="LLAMA_RPC_BUILD is not set")]


@pytest.fixture
def start_on_gpu(monkeypatch):
    port, env = servers.free_port(), {"LLAMA_CPP_LIB_PATH": BUILD}
    program = [sys.executable, "-m", "tests.support.remote_gpu", port]
    with servers.Process(program, env) as device:
        device.wait_until(psutil.Process(device.pid).net_connections, "it listened")

        def start(free_mb, *flags):
            monkeypatch.setattr(servers, "PROGRAM", [*program, free_mb])
            return servers.Server("backend", *flags, env=env)

        yield start
        device.send(signal.SIGKILL)  # It blocks in native code.


def account(server):
    """The layers on the GPU, and its megabytes by purpose."""
    layers, parts = re.search(
        r"Memory: (\d+) of \d+ layers on the GPU; \d+ MB in RPC0\S* \((.*?)\)", server.log
    ).groups()
    return int(layers), {purpose: int(size) for purpose, size in re.findall(r"(\w[a-zA-Z ]*) (\d+)", parts)}


def test_the_cache_is_fitted_to_the_device_and_the_promises_hold_there(start_on_gpu):
    with start_on_gpu(1000) as server, ThreadPoolExecutor(3) as pool:
        status = server.wait_until_ready().status()
        layers, sizes = account(server)
        assert layers == 31
        assert 300 < sizes["KV cache"] + sizes["scratch"] <= 1000 - 512
        assert (status.model.kernels, status.limits.kv_pool_tokens) == ("stock, since the model is on a GPU", 0)

        stream = server.grpc.generate(pb.GenerateRequest(**ENDLESS))
        read_until(stream, "delta")
        assert all("Paris" in answer.text for answer in pool.map(lambda _: generate(server, **QUESTION), range(3)))
        stream.close()
        server.wait_until_idle()
        request = {"prompt_token_ids": long_prompt(100, 0), "max_tokens": 1}
        assert [generate(server, **request).finished.usage.cached_tokens > 90 for _ in range(2)] == [False, True]
        server.send(signal.SIGTERM)
        assert server.wait() == 0


def test_layers_that_do_not_fit_stay_on_the_cpu(start_on_gpu):
    with start_on_gpu(750, "--parallel", 1, "--max-context", 4096) as server:
        layers, sizes = account(server.wait_until_ready())
        assert 1 < layers < 31
        assert sum(sizes.values()) <= 750 - 512
        assert "Paris" in generate(server, **QUESTION).text


def test_an_embedder_runs_there(start_on_gpu):
    with start_on_gpu(1000, "--model", "sentence-transformers/all-MiniLM-L6-v2") as server:
        texts = [{"text": text} for text in ("a quiet pond", "a calm lake", "tax law")]
        pond, *others = (
            each.values for each in server.wait_until_ready().grpc.embed(pb.EmbedRequest(inputs=texts)).embeddings
        )
        lake, law = (sum(a * b for a, b in zip(pond, other, strict=True)) for other in others)
        assert (account(server)[0], lake > 0.5 > law) == (7, True)
