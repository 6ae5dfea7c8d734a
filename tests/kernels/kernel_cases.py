"""Each Triton kernel against its reference. `test_kernels.py` runs this file on a GPU or under the interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ledom.kernels import checked, fused, reference
from ledom.kernels.paged_attention_triton import prepare_triton_attention
from paged_inputs import compute_expected_attention, make_paged_inputs
from triton_interpreter import patch_fp8_casts

patch_fp8_casts()
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = torch.float8_e4m3fn, torch.float8_e5m2
dimensions = st.integers(1, 17).map(lambda count: 16 * count)  # multiples of 16 for fp8, around the tile sizes
with_few_examples = settings(derandomize=True, max_examples=20, deadline=None, database=None)


def make_matrix(row_count, column_count, magnitude=1.0):
    values = torch.randn(row_count, column_count, generator=torch.Generator().manual_seed(row_count + column_count))
    return (magnitude * values).to(DEVICE, torch.bfloat16)


def make_inputs(prologue, row_count, column_count, magnitude=1.0):
    x = make_matrix(row_count, column_count * (2 if "swiglu" in prologue else 1), magnitude)
    second_inputs = {
        "rms_norm": [make_matrix(1, column_count)[0]],
        "swiglu_gradient": [make_matrix(row_count, column_count)],
    }
    return prologue, [x, *second_inputs.get(prologue, [])], 1e-3 if prologue == "rms_norm" else 0.0


def run_quantize(module, inputs, dtype, previous_scale=0.0):
    amax = torch.zeros((), device=DEVICE)
    return *module.quantize(*inputs, dtype, torch.tensor(previous_scale, device=DEVICE), amax), amax


@with_few_examples
@pytest.mark.parametrize("prologue", reference.PROLOGUES)
@given(dimensions, dimensions, st.sampled_from(DTYPES), st.integers(-6, 1), st.sampled_from([0.0, 2.0**-40, 1.0]))
def test_quantize_equals_reference(prologue, row_count, column_count, dtype, exponent, previous_scale):
    inputs = make_inputs(prologue, row_count, column_count, 10.0**exponent)
    values, transposed, scale, amax = run_quantize(fused, inputs, dtype, previous_scale)
    expected_values, _, expected_scale, expected_amax = run_quantize(reference, inputs, dtype, previous_scale)
    assert scale == expected_scale
    assert amax.item() == pytest.approx(expected_amax.item(), rel=1e-5)
    assert transposed.is_contiguous()
    assert transposed.float().equal(values.float().T)
    # A prologue's fp32 arithmetic may differ in the last bit, and so round to the adjacent fp8 value.
    assert (values.float() != expected_values.float()).float().mean() <= (0 if prologue == "identity" else 5e-3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_quantize_does_not_saturate_outlier_in_last_tile(dtype):
    x = make_matrix(272, 144)
    previous_scale = run_quantize(fused, ("identity", [x], 0.0), dtype)[2].item()
    x[-1, -1] = -3 * 2.0**20
    values, transposed, scale, _ = run_quantize(fused, ("identity", [x], 0.0), dtype, previous_scale)
    assert values.float()[-1, -1] * scale == -3 * 2.0**20
    assert transposed.float()[-1, -1] * scale == -3 * 2.0**20


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("prologue", reference.PROLOGUES)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_quantize_returns_infinite_scale_for_non_finite_value(prologue, value):
    inputs = make_inputs(prologue, 144, 80)
    inputs[1][0][-1, -1] = value
    assert run_quantize(fused, inputs, torch.float8_e4m3fn, 1.0)[2] == torch.inf


def test_quantize_preserves_all_zero_input():
    values, _, scale, _ = run_quantize(fused, make_inputs("identity", 16, 16, 0.0), torch.float8_e5m2)
    assert not (values.float() * scale).any()


@with_few_examples
@given(dimensions, dimensions, dimensions)
def test_add_scaled_product_equals_float64_product(m, n, k):
    a, b = make_matrix(m, k).to(torch.float8_e5m2), make_matrix(n, k).to(torch.float8_e4m3fn)
    accumulator = make_matrix(m, n).float()
    expected = accumulator + (a.double() / 4) @ (b.double() * 2).T
    fused.add_scaled_product(accumulator, a, b, *(torch.tensor(scale, device=DEVICE) for scale in (0.25, 2.0)))
    is_fused = accumulator.is_cuda and hasattr(torch.nn.functional, "scaled_addmm_")
    tolerance = 1e-3 if is_fused else 3e-3  # the unfused path rounds the product to bf16
    assert reference.compute_relative_error(accumulator, expected) < tolerance


@pytest.mark.parametrize("prologue", reference.PROLOGUES)
def test_checked_quantize_passes_over_several_chunks(prologue):
    inputs = make_inputs(prologue, 1040, 48)
    assert run_quantize(checked, inputs, DTYPES[1])[2] == run_quantize(reference, inputs, DTYPES[1])[2]


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE.type == "cpu", reason="the interpreter would take hours")
def test_quantize_handles_offsets_beyond_int32():
    x = torch.zeros(2**16 + 16, 2**15, dtype=torch.bfloat16, device=DEVICE)
    x[-1, -1] = 3
    values, transposed, scale, _ = run_quantize(fused, ("identity", [x], 0.0), torch.float8_e4m3fn)
    assert values[-1, -1].float() * scale == 3
    assert transposed[-1, -1].float() * scale == 3


@pytest.mark.parametrize(
    ("seq_lens", "head_count", "kv_head_count", "head_dim"),
    [([1100, 1], 8, 1, 256), ([65, 16, 3], 4, 2, 192), ([70], 18, 1, 8), ([130, *[2] * 8], 3, 3, 64)],
)
def test_paged_attention_equals_reference(seq_lens, head_count, kv_head_count, head_dim, monkeypatch):
    if len(seq_lens) > 1:  # few splits, as in a large batch, so that a program reads several tiles
        monkeypatch.setattr("ledom.kernels.paged_attention_triton._TARGET_PROGRAM_COUNT", 8)
    indices, qkv = make_paged_inputs(seq_lens, head_count, kv_head_count, head_dim)
    expected = compute_expected_attention(*indices, *qkv)
    tolerances = {torch.float32: 1e-5, torch.bfloat16: 0.02} if DEVICE.type == "cuda" else {torch.float32: 1e-5}
    for dtype, tolerance in tolerances.items():
        actual = prepare_triton_attention(*(x.to(DEVICE) for x in indices))(*(x.to(DEVICE, dtype) for x in qkv))
        assert reference.compute_relative_error(actual.cpu(), expected) < tolerance
