"""The Triton kernel, run by Triton's interpreter and compiled for an H100. test_devices.py runs it on a GPU."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from rlhf.inference.paged_attention import Layer
from tests import launching

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton, which is only for Linux")
CASES = [  # query heads, key heads, width, window, softcap
    (14, 2, 64, None, None),
    (4, 4, 8, None, None),
    (6, 2, 80, 70, None),
    (8, 4, 256, 3, 2.0),
]


def assert_equals_attention_over_each_row(device, dtype, tolerance):
    from rlhf.inference.attention_kernel import decode_attention

    torch.manual_seed(0)
    lengths = [1, 17, 128, 129, 200]
    for heads, key_heads, width, window, softcap in CASES:
        table = torch.randperm(1000).view(5, 200)
        cache = torch.full([1000, 2, key_heads, width], torch.nan, dtype=dtype)
        for slots, length in zip(table, lengths, strict=True):
            cache[slots[:length]] = torch.randn(length, 2, key_heads, width).to(dtype)
        query = torch.randn(5, heads + 3, width).to(dtype)
        positions = torch.tensor(lengths) - 1
        layer = Layer(0, key_heads, 0.2, window, softcap)
        others = (tensor.to(device) for tensor in (cache.flatten(1), table, positions))
        found = decode_attention(layer, query.to(device)[:, :heads], *others).cpu()
        for row, length in enumerate(lengths):
            seen = cache[table[row, :length][-(window or length) :]].double()
            keys, values = seen.repeat_interleave(heads // key_heads, dim=2).unbind(1)
            scores = 0.2 * torch.einsum("hd,lhd->hl", query[row, :heads].double(), keys)
            scores = softcap * torch.tanh(scores / softcap) if softcap else scores
            expected = torch.einsum("hl,lhd->hd", scores.softmax(-1), values)
            assert (found[row] - expected.flatten()).abs().max() < tolerance


def interpret():
    """The interpreter is wrong in bf16."""
    from rlhf.inference import parity_checks
    from tests import tiny

    assert_equals_attention_over_each_row("cpu", torch.float32, 1e-5)
    assert_equals_attention_over_each_row("cpu", torch.float16, 5e-3)
    parity_checks.has_triton = lambda device: True
    for architecture in ("gpt2", "gemma2"):
        run = tiny.trainer(model=tiny.model(architecture), max_new_tokens=4)
        assert run.rollouts.spec.engine.sampler.model.paths.kernel
        for episode in tiny.roll_out(run, [1, 2]):
            assert episode.stats.log_probs == pytest.approx(tiny.stock_log_probs(run.model, episode), abs=1e-4)


def in_a_process(function, **variables):
    """Triton decides on import whether it interprets."""
    program = f"from tests.inference.test_attention_kernel import {function}; {function}()"
    subprocess.run([sys.executable, "-c", program], env=launching.environment(**variables), check=True)


def test_the_kernel_equals_attention_over_each_row_also_inside_the_engine():
    in_a_process("interpret", TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    "dtype, case", [("bf16", CASES[0]), *(pytest.param("fp32", case, marks=pytest.mark.wide) for case in CASES[1:])]
)
def test_the_kernel_compiles_for_an_h100_within_a_small_gpus_shared_memory(dtype, case, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget

    from rlhf.inference.attention_kernel import kernel, kernel_constants

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    heads, key_heads, width, window, softcap = case
    torch_dtype = torch.bfloat16 if dtype == "bf16" else torch.float32
    constants = kernel_constants(Layer(0, key_heads, 1.0, window, softcap), heads, width, torch_dtype)
    types = [f"*{dtype}"] * 2 + ["*i64"] * 2 + [f"*{dtype}"] + ["i32"] * 3 + ["fp32"] + ["constexpr"] * len(constants)
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"] and compiled.metadata.shared <= 2**16
