"""Decodes the documents of a shard back to text."""

from collections.abc import Iterator, Sequence

import numpy as np

from ledom.data.shards.checksums import open_verified_shard
from ledom.data.shards.shard_set import Shard, ShardSet
from ledom.data.shards.token_stream import TokenStream
from ledom.tokenizer.base import Tokenizer


def decode_shard_documents(
    shard_set: ShardSet, shard: Shard, tokenizer: Tokenizer, max_tokens: int, indices: Sequence[int] | None = None
) -> Iterator[str]:
    """Yield the text of each document that ends within the first `max_tokens` of `shard`, or of those at `indices`.

    The checksum is verified.
    """
    name = shard.location.removeprefix(f"{shard_set.location}/")
    with shard_set.fetch_files([name]) as directory:
        path = str(directory / name)
        stream = TokenStream([shard], shard_set.eos_token_id, lambda _: open_verified_shard(shard, path))
        packed_ids = stream.read_range(0, min(max_tokens + 1, len(stream)))
    token_ids = np.frombuffer(packed_ids, f"<u{shard.dtype_bytes}")
    eos_positions = np.flatnonzero(token_ids == shard_set.eos_token_id)
    for index in range(len(eos_positions) - 1) if indices is None else indices:
        yield tokenizer.decode(token_ids[eos_positions[index] + 1 : eos_positions[index + 1]].tolist())
