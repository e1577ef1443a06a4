"""Lets vLLM's hidden-states connector and the `speculators` trainer run without a GPU.

Both address a GPU by name, for copying and waiting only. With this folder on PYTHONPATH, those
calls go to the CPU or do nothing. No arithmetic is changed.
"""

import contextlib
import functools

import torch


class Finished:
    """A stream or an event. On a CPU, all work is done by the time anyone asks."""

    def __init__(self, *args, **options):
        pass

    record = synchronize = wait_event = wait_stream = __init__

    def query(self):
        return True


def to_cpu(move):
    @functools.wraps(move)
    def to(self, *args, **options):
        return move(
            self, *["cpu" if type(each) is int else each for each in args[:1]], *args[1:], **options
        )

    return to


def on_stream(stream):
    torch.cuda.Event = Finished  # again: vLLM's CPU worker has put in one that can't be queried
    return contextlib.nullcontext()


def unpinned(make):
    return lambda *args, pin_memory=False, **options: make(*args, **options)


torch.cuda.Stream = torch.cuda.Event = Finished
torch.cuda.stream = on_stream
torch.empty_like = unpinned(torch.empty_like)
torch.accelerator.synchronize = lambda *args: None
torch.nn.Module.to = to_cpu(torch.nn.Module.to)
torch.Tensor.to = to_cpu(torch.Tensor.to)
