"""The reference kernels against autograd and hand-written values, and the Triton kernels without a GPU."""

import os
import sys
from pathlib import Path

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from helpers import ROOT, run_command
from ledom.kernels import paged_attention_triton, quantize, reference
from ledom.kernels.paged_attention import prepare_gather_attention, prepare_sparse_attention
from paged_inputs import compute_expected_attention, make_paged_inputs

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def compile_for_sm90(kernel, argument_types, constants):
    """Compile `kernel` for an H100, assuming that the pointers in `argument_types` are aligned, as PyTorch's are."""
    constexprs = {name: value for name, value in constants.items() if name in kernel.arg_names}
    options = {name: value for name, value in constants.items() if name not in constexprs}
    signature = dict(zip(kernel.arg_names, argument_types, strict=False)) | dict.fromkeys(constexprs, "constexpr")
    alignments = {
        (index,): [["tt.divisibility", 16]] for index, name in enumerate(argument_types) if name.startswith("*")
    }
    return triton.compile(ASTSource(kernel, signature, constexprs, alignments), GPUTarget("cuda", 90, 32), options)


@pytest.mark.slow
def test_triton_kernels_equal_their_references():
    environment = os.environ | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    cases_path = Path(__file__).with_name("kernel_cases.py")
    assert (
        " passed"
        in run_command(sys.executable, "-m", "pytest", "--noconftest", cases_path, cwd=ROOT, env=environment).stdout
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(8192, 16384), (8192, 3072), (2**17, 24576), (208, 80)])
@pytest.mark.parametrize("prologue", reference.PROLOGUES)
def test_quantize_compiles_for_sm90_with_16_byte_accesses(prologue, shape):
    dtype, fp8_pointer_type = (E5M2, "*fp8e5") if prologue == "swiglu_gradient" else (E4M3, "*fp8e4nv")
    argument_types = "*bf16", "*bf16", fp8_pointer_type, fp8_pointer_type, "*fp32", "*fp32", "*i32", "fp32", "i32"
    constants = quantize.get_constants(prologue, dtype, *shape)
    ptx = compile_for_sm90(quantize.quantize_kernel, argument_types, constants).asm["ptx"]
    assert "ld.global.v4" in ptx
    assert "st.global.v4" in ptx
    assert "st.global.b8" not in ptx


@pytest.mark.slow
@pytest.mark.parametrize(
    ("q_shape", "kv_head_count", "dtype"),
    [((1, 8, 256), 1, torch.bfloat16), ((256, 16, 192), 16, torch.bfloat16), ((4, 8, 256), 1, torch.float32)],
)
def test_paged_attention_compiles_for_sm90(q_shape, kv_head_count, dtype):
    constants = paged_attention_triton.get_constants(torch.empty(q_shape, dtype=dtype), kv_head_count, 8192)
    pointer_type = "*bf16" if dtype == torch.bfloat16 else "*fp32"
    argument_types = *[pointer_type] * 3, "*i32", "*i64", "*i64", "*fp32", "*fp32"
    kernel = compile_for_sm90(paged_attention_triton.attend_split_kernel, argument_types, constants)
    assert kernel.metadata.shared <= 99 * 1024  # the limit of the smallest GPU with bf16
    constants = {name: constants[name] for name in ("HEAD_DIM", "SPLIT_COUNT", "BLOCK_CHANNELS")}
    assert compile_for_sm90(paged_attention_triton.combine_splits_kernel, ("*fp32", "*fp32", pointer_type), constants)


@settings(max_examples=20)
@pytest.mark.parametrize("prepare_attention", [prepare_gather_attention, prepare_sparse_attention])
@given(st.lists(st.integers(1, 300), min_size=1, max_size=5), st.integers(1, 3), st.integers(1, 3), st.integers(1, 70))
def test_paged_attention_equals_softmax_of_each_sequence(prepare_attention, lengths, group_size, kv_heads, head_dim):
    indices, (q, keys, values) = make_paged_inputs(lengths, group_size * kv_heads, kv_heads, head_dim)
    attend = prepare_attention(*indices)
    for scale in 1, 30:  # the second layer has scores whose exponential overflows
        expected = compute_expected_attention(*indices, scale * q, keys, values)
        torch.testing.assert_close(attend(scale * q, keys, values), expected, atol=2e-4, rtol=0)


def test_swiglu_gradient_equals_autograd():
    gate_up = torch.linspace(-9, 9, 48, dtype=torch.float64).view(4, 12).requires_grad_()
    grad_output = torch.linspace(-1, 2, 24, dtype=torch.float64).view(4, 6)
    (expected,) = torch.autograd.grad(reference.apply_swiglu(gate_up), gate_up, grad_output)
    torch.testing.assert_close(reference.compute_swiglu_gradient(gate_up.detach(), grad_output), expected)


def test_rms_norm_gradients_equal_autograd():
    x, grad_output, weight = torch.randn(3, 5, 12, generator=torch.Generator().manual_seed(0))
    inputs = x.requires_grad_(), weight[0].clone().requires_grad_()
    expected = torch.autograd.grad(reference.rms_norm(*inputs, 0.1), inputs, grad_output)
    torch.testing.assert_close(reference.compute_rms_norm_gradients(*inputs, 0.1, grad_output), expected)


def test_quantize_keeps_scale_until_amax_would_saturate():
    scale, amax, scales = torch.zeros(()), torch.zeros(()), []
    for value in 3.0, 0.5, 7.0, 7.5, 1.0:
        values, _, scale = reference.quantize("identity", [torch.tensor([[value]])], 0.0, E4M3, scale, amax)
        assert values.float() * scale == value
        scales.append(scale.item())
    assert scales == [1 / 64, 1 / 64, 1 / 64, 1 / 32, 1 / 32]  # 7 / (1 / 64) is e4m3's largest value, 448
    assert amax == 7.5
