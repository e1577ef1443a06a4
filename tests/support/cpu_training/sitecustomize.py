"""Lets vLLM's hidden-states connector and the `speculators` trainer run without a GPU.

Both address a GPU by name, for copying, casting and waiting. With this folder on PYTHONPATH, those
calls go to the CPU or do nothing.
"""

import functools
import types

import safetensors
import torch


class Finished:
    """An event. On a CPU, all work is done by the time anyone asks."""

    def __init__(self, *args, **options):
        pass

    record = synchronize = __init__

    def query(self):
        return True


def to_cpu(move):
    @functools.wraps(move)
    def to(self, *args, **options):
        return move(
            self, *["cpu" if type(each) is int else each for each in args[:1]], *args[1:], **options
        )

    return to


class KeepsEvent(types.ModuleType):
    """vLLM's CPU worker puts in an event of its own, which its connector then can't query."""

    def __setattr__(self, name, value):
        super().__setattr__(name, Finished if name == "Event" else value)


def forcing(function, **fixed):
    return lambda *args, **options: function(*args, **options | fixed)


def on_cpu(start):
    return lambda self, device_type, *args, **options: start(self, "cpu", *args, **options)


torch.autocast.__init__ = on_cpu(torch.autocast.__init__)
torch.cuda.Event = Finished
torch.cuda.__class__ = KeepsEvent
torch.empty_like = forcing(torch.empty_like, pin_memory=False)
torch.load = forcing(torch.load, map_location="cpu")
safetensors.safe_open = forcing(safetensors.safe_open, device="cpu")
torch.accelerator.synchronize = lambda *args: None
torch.nn.Module.to = to_cpu(torch.nn.Module.to)
torch.Tensor.to = to_cpu(torch.Tensor.to)
