"""Each kernel against ggml's own result, over seeded shapes, on every instruction set."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from evenstream_backend.llama.kernels.build import CPU_FLAGS, build, compiler_flags, instruction_sets
from evenstream_backend.llama.kernels.check import WEIGHT_TYPES, Attention, Gelu, Product, find_mismatch, relative_error
from evenstream_backend.llama.kernels.native import Library

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="the kernels need Linux on x86 with AVX2")

SANITIZING = "libasan" in os.environ.get("LD_PRELOAD", "")
in_ci = pytest.mark.skipif(SANITIZING or os.environ.get("CI") != "true", reason="only in CI, since it compiles again")
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
EMULATION = ["-Wno-psabi", "-O0", "-isystem", str(Path(__file__).with_name("emulated"))]


@pytest.fixture(scope="module", params=instruction_sets()[:1] if SANITIZING else CPU_FLAGS)
def library(request):
    if request.param in instruction_sets():
        flags = compiler_flags(request.param)
    elif Path("/usr/include/simde").exists() or os.environ.get("CI") == "true":
        macros = [flag for flag in compiler_flags(request.param) if flag.startswith("-D")]
        flags = [*compiler_flags("AVX2"), *macros, *EMULATION]
    else:
        pytest.skip(f"this CPU has no {request.param}, and SIMDe is not installed to emulate it")
    return Library(build([*flags, *WARNINGS, *(["-O0", "-fsanitize=address"] if SANITIZING else [])]))


def normal(random, *shape):
    """Of uneven size, so that blocks differ in scale."""
    return (random.standard_normal(shape) * random.lognormal(size=shape) ** 0.5).astype(np.float32)


def random_product(weight_type, seed, *, has_experts):
    random = np.random.default_rng(seed)
    columns = int(random.integers(1, 4)) * (256 if "K" in weight_type else 32)
    rows, num_tokens = int(random.integers(1, 70)), [1, 2, 3, 4, 5, 6, 7, 8, 9, 37][seed]
    if not has_experts:
        return Product(weight_type, normal(random, rows, columns), normal(random, 1 + seed // 8, num_tokens, columns))
    chosen = np.array([random.permutation(6)[:3] for _ in range(num_tokens)], np.int32)
    inputs = normal(random, num_tokens, 3 if seed % 2 else 1, columns)
    return Product(weight_type, normal(random, 6, rows, columns), inputs, chosen)


@pytest.mark.parametrize("has_experts", [False, True], ids=["dense", "experts"])
@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_a_product_equals_ggmls(library, weight_type, has_experts):
    for seed in range(10):
        product = random_product(weight_type, seed, has_experts=has_experts)
        # For blocks of 32, ggml rounds an input's scale to half precision.
        assert relative_error(product.run(library, 1 + seed % 3), product.run(None)) < 1e-3, seed


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_the_largest_weights_and_inputs_overflow_no_sum(library, weight_type):
    weights = np.ones((4, 256), np.float32) * [[1], [-1], [1], [-1]]
    weights[2:, ::16] *= -1.01
    product = Product(weight_type, weights.astype(np.float32), np.array([[1] * 256, [-1] * 256, [0] * 256], np.float32))
    assert product.run(library) == pytest.approx(product.run(None), rel=1e-3)


@pytest.mark.parametrize("weight_type", [*WEIGHT_TYPES, None])
def test_a_tokens_product_is_the_same_bits_in_any_company(library, weight_type):
    random = np.random.default_rng(0)
    product = Product(weight_type, normal(random, 40, 512), normal(random, 21, 512))
    together = product.run(library, 3)
    assert relative_error(together, product.run(None)) < 1e-3
    for count in range(1, 9):
        assert np.array_equal(replace(product, inputs=product.inputs[-count:]).run(library), together[-count:])


def masks(random, num_tokens, num_cells):
    cells, ends = np.arange(num_cells), np.arange(num_cells - num_tokens, num_cells)[:, None]
    owners = random.integers(num_tokens, size=num_cells) == np.arange(num_tokens)[:, None]
    return {
        "causal": cells <= ends,
        "sliding": (cells <= ends) & (cells > ends - 45),
        "streams": owners | (cells == ends),
        "shared prefix": owners | (cells < 70),
        "encoder": cells // 20 == ends // 20,
        "scattered": (random.random((num_tokens, num_cells)) < 0.3) | (cells == ends),
    }


def exact(attention):
    """In double precision, where ggml adds in half."""
    sharing, size = len(attention.queries) // len(attention.keys), attention.queries.shape[-1]
    keys, values = (
        part.astype(np.float16).astype(float).repeat(sharing, 0) for part in (attention.keys, attention.values)
    )
    scores = attention.queries @ keys.transpose(0, 2, 1) / np.sqrt(size)
    if attention.softcap:
        scores = attention.softcap * np.tanh(scores / attention.softcap)
    weights = np.exp(scores) * attention.visible
    sinks = 0 if attention.sinks is None else np.exp(attention.sinks)[:, None, None]
    return (weights / (weights.sum(-1, keepdims=True) + sinks) @ values).transpose(1, 0, 2)


@pytest.mark.parametrize(
    ("key_size", "value_size", "num_kv_heads", "sharing", "num_tokens"),
    [
        (32, 32, 4, 1, 1),
        (64, 64, 3, 3, 8),
        (80, 80, 1, 16, 29),
        (128, 128, 2, 7, 2),
        (192, 128, 2, 1, 5),
        (256, 256, 1, 2, 3),
    ],
)
def test_attention_equals_ggmls_and_the_definition(library, key_size, value_size, num_kv_heads, sharing, num_tokens):
    random = np.random.default_rng(key_size)
    num_heads, num_cells = num_kv_heads * sharing, int(random.integers(100, 200))
    queries, keys = normal(random, num_heads, num_tokens, key_size), normal(random, num_kv_heads, num_cells, key_size)
    values = normal(random, num_kv_heads, num_cells, value_size)
    for turn, (kind, visible) in enumerate(masks(random, num_tokens, num_cells).items()):
        sinks = 3 * normal(random, num_heads) if turn % 2 else None
        attention = Attention(queries, keys, values, visible, softcap=2.0 * (turn % 3 == 0), sinks=sinks)
        ours = attention.run(library, 1 + turn % 3)
        assert relative_error(ours, attention.run(None)) < 1e-2, kind
        assert relative_error(ours, exact(attention)) < 1e-4, kind


def test_gelu_equals_ggmls_and_the_definition(library):
    x = np.concatenate([np.linspace(-12, 12, 120), [0, 1e-30, 50, -50, 1e4, -1e4, 1e20, -1e20]]).reshape(4, 32)
    gelu = Gelu(x.astype(np.float32))
    ours = gelu.run(library, 3)
    assert ours == pytest.approx(gelu.run(None), rel=1e-3, abs=1e-3)
    assert ours == pytest.approx(x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))), rel=1e-5, abs=1e-6)


def test_the_check_at_start_passes_and_would_name_a_wrong_kernel(library, monkeypatch):
    assert find_mismatch(library) is None
    run = Attention.run
    monkeypatch.setattr(Attention, "run", lambda self, ours: run(self, ours) * (np.nan if ours else 1))
    assert find_mismatch(library) == "attention"


@in_ci
def test_every_instruction_set_compiles_with_no_warning():
    assert all(build([*compiler_flags(name), *WARNINGS]).exists() for name in CPU_FLAGS)


@in_ci
def test_no_kernel_strays_outside_its_memory():
    preload = [
        subprocess.check_output(["c++", f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    ]
    env = os.environ | {"LD_PRELOAD": " ".join(preload), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=Path(__file__).parents[4])
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
