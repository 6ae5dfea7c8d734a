# The benchmark's default shape, sized for two CPU cores.
model: {layers: 4, hidden: 256, heads: 4, kv_heads: 1, ffn: 1024, vocab_size: 8192}
data: {seq_len: 512}
train: {batch_size: 8}
