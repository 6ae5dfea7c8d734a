"""An export of a trained checkpoint works in transformers, without Ledom."""

import json
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from helpers import generate_stories, run_command, run_in_process
from ledom.checkpoint.huggingface.export import export_model
from ledom.checkpoint.loader import open_model
from ledom.checkpoint.paths import list_checkpoints
from ledom.errors import InputError
from reference import compute_ledom_logits

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("direction", ["reverse", "forward"])
def test_export_logits_match_in_transformers(direction, trained, exported):
    hf_model, loading_info = AutoModelForCausalLM.from_pretrained(exported[direction], output_loading_info=True)
    assert not any(loading_info.values())
    assert type(hf_model).__name__ == "LlamaForCausalLM"
    assert len(list(exported[direction].glob("*.safetensors"))) > 1
    assert hf_model.config.direction == direction
    assert hf_model.config.eos_token_id == 2

    hf_tokenizer = AutoTokenizer.from_pretrained(exported[direction])
    input_ids = torch.tensor([hf_tokenizer(" ".join(generate_stories(9, 7))).input_ids[:32]])
    with torch.no_grad():
        expected = hf_model(input_ids).logits[0]
    for directory in trained[direction], exported[direction]:
        torch.testing.assert_close(compute_ledom_logits(directory, input_ids), expected, atol=2e-5, rtol=1e-5)

    # Negative control: the comparison detects the interleaved RoPE layout.
    for layer in hf_model.model.layers:
        for projection in layer.self_attn.q_proj, layer.self_attn.k_proj:
            projection.weight.data = projection.weight.data.view(-1, 2, 5, 40).transpose(1, 2).reshape(-1, 40)
    assert (hf_model(input_ids).logits[0] - expected).abs().max() > 1e-2


def test_export_command_writes_sharded_bf16_weights(trained, tmp_path):
    run_in_process("export", trained["reverse"], tmp_path / "out", "--precision", "bf16", "--shard-gb", "3e-5")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    original, rounded = (
        open_model(path).read_tensor("blocks.1.qkv") for path in (trained["reverse"], tmp_path / "out")
    )
    assert torch.equal(original.bfloat16().float(), rounded)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-9], "missing or corrupt"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "fails its checksum"),
    ],
    ids=["truncated", "flipped-bit"],
)
def test_export_of_corrupt_checkpoint_names_the_file_and_writes_nothing(corrupt, message, trained, tmp_path):
    checkpoint = shutil.copytree(list_checkpoints(trained["reverse"])[-1], tmp_path / "copy")
    rank_file = checkpoint / "rank-00001.safetensors"
    rank_file.write_bytes(corrupt(rank_file.read_bytes()))
    with pytest.raises(InputError, match=f"rank-00001.*{message}"):
        export_model(open_model(checkpoint), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


def test_load_does_not_import_deepspeed_streaming_or_transformers(trained):
    slow_imports = "{'deepspeed', 'streaming', 'transformers'}"
    code = f"import sys, ledom; ledom.load(sys.argv[1]).generate('a'); print({slow_imports} & set(sys.modules))"
    assert run_command(sys.executable, "-c", code, trained["reverse"]).stdout == "set()\n"
