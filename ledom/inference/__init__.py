"""Scoring and generation.

`loader` selects a `ModelRunner`, puts one on each device behind an `Executor`, and returns a `LanguageModel`. That
class converts between text in reading order and token ids in model order. `scoring` splits the ids into batches for
the runners, and `generation` passes them as requests to each runner's `Engine`.

In one step of `NativeEngine`, the `Scheduler` gives waiting requests a slot and entries of the `KVCache`, the cache
prefills what no other sequence has computed, and `DecodeStep` runs the model and the `Sampler` on every running slot.
"""
