"""Converts an export to GGUF and serves it with a real `llama-server` on loopback. `.ci/run` installs llama.cpp."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import gguf
import pytest
from safetensors.numpy import load_file
from sentencepiece import sentencepiece_model_pb2

requires_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="llama-server is not on PATH; .ci/run installs it from conda-forge"
)


def convert_to_gguf(export_directory, path):
    """Write an fp32 `llama` export with a SentencePiece tokenizer to `path`, and return `path`.

    No package ships llama.cpp's convert_hf_to_gguf.py, so this uses `gguf`, the library that the script is built on.
    """
    config = json.loads((export_directory / "config.json").read_text())
    tokenizer_config = json.loads((export_directory / "tokenizer_config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_theta") or config["rope_parameters"]["rope_theta"])

    proto = sentencepiece_model_pb2.ModelProto.FromString((export_directory / "tokenizer.model").read_bytes())
    padding = range(len(proto.pieces), config["vocab_size"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list([piece.piece for piece in proto.pieces] + [f"[PAD{index}]" for index in padding])
    writer.add_token_scores([piece.score for piece in proto.pieces] + [-1000.0] * len(padding))
    writer.add_token_types([piece.type for piece in proto.pieces] + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(tokenizer_config["add_bos_token"])
    writer.add_add_space_prefix(tokenizer_config["add_prefix_space"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for weights_path in export_directory.glob("*.safetensors"):
        for name, weight in load_file(weights_path).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp's RoPE rotates adjacent pairs
                weight = weight.reshape(-1, 2, head_dim // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def run_llama_server(gguf_path, *options):
    """Yield the base URL of a `llama-server` that computes in fp32, so that its results match Ledom's."""
    command = ["llama-server", "-m", gguf_path, "--host", "127.0.0.1", "--port", 0, "--threads", 1, "--no-warmup"]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", *options]
    log_path = gguf_path.with_suffix(f".{time.monotonic_ns()}.log")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(list(map(str, command)), stdout=log_file, stderr=log_file, env=environment) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while not (match := re.search(r"listening on (http://127\.0\.0\.1:\d+)\s", log_path.read_text())):
                assert process.poll() is None, log_path.read_text()
                assert time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.05)
            yield match[1]
        finally:
            process.kill()
