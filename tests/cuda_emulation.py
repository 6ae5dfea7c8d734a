"""Runs the engine's GPU path on a CPU. As in a CUDA graph, a replay repeats the recorded operations and no Python."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ledom.inference import engine
from ledom.inference.decode_step import DecodeState
from ledom.kernels.paged_attention import prepare_gather_attention


@torch.library.custom_op("tests::paged_attention", mutates_args=())
def attend_cache(indices: list[torch.Tensor], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return prepare_gather_attention(*indices)(q, k, v)


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        for function, args, kwargs, recorded in self.calls:
            for target, source in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                if target.data_ptr() != source.data_ptr():
                    target.copy_(source)


def build_captured_batch(decoder, min_capacity, is_compiled):
    return engine._build_captured_batch(DecodeState(decoder, engine.MAX_BATCH_SIZE, min_capacity), is_compiled)


@contextmanager
def emulate_cuda_graphs():
    replacements = {
        "torch.cuda.CUDAGraph": RecordedGraph,
        "torch.cuda.graph": lambda graph, *_: graph,
        "torch.cuda.Stream": object,
        "torch.cuda.graph_pool_handle": object,
        "ledom.inference.cuda_graphs.prepare_triton_attention": lambda *indices: partial(attend_cache, list(indices)),
        "ledom.inference.sampling._sort_descending": lambda x: x.sort(descending=True).values,
        "ledom.inference.engine._build_batch": build_captured_batch,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        yield
