"""Running a block: its weights are whole until it returns, and autograd keeps none of them."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ds_peft_patch.ranks.threads import is_background_thread
from ds_peft_patch.step import saved
from ds_peft_patch.step.blocks import Block
from ds_peft_patch.step.fetcher import Fetcher
from ds_peft_patch.step.state import thread
from ds_peft_patch.weights import Hold, Weight, gather, weight_of


class Frame(ExitStack):
    """One call of a block."""

    def __init__(self, runner: Runner, block: Block) -> None:
        super().__init__()
        self.runner, self.block = runner, block
        self.weights: set[Weight] = set()  # those that it holds
        self.by_reference = not (block.is_resident and saved.keeps_views())  # how autograd must save them


class Runner(ABC):
    """A subclass picks the calls that are blocks: one beside an engine's hooks, and one where there is no engine."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher = fetcher

    def run(self, block: Block, forward: Callable[[], object]) -> object:
        with Frame(self, block) as frame:
            if frame.by_reference:
                frame.enter_context(saved.by_reference())
            thread.frames.append(frame)
            frame.callback(thread.frames.pop)
            if (is_whole := self.is_holding(block)) and not frame.by_reference:
                return forward()
            if block.weights:
                fetches = block.channel and not is_whole and not is_background_thread()
                self.hold(frame, block.weights, block if fetches else None)
            output = forward()
            return _outliving(output, frame.weights) if frame.weights else output

    def hold(self, frame: Frame, weights: list[Weight], fetched_as: Block | None = None) -> None:
        """Keep `weights` whole until the end of `frame`."""
        served = self.fetcher.get(fetched_as) if fetched_as else {}
        frame.enter_context(gather.held(weights, frame.block.what, Hold.COMPUTE, served))
        frame.weights.update(weights)
        if torch.is_grad_enabled() and frame.by_reference:
            read = functools.partial(self.read_in_backward, fetched_as) if fetched_as else saved.read_alone
            frame.enter_context(saved.watching(weights, read))

    def is_holding(self, block: Block) -> bool:
        """Whether its weights are whole for all of the pass that is running."""
        return False

    @abstractmethod
    def read_in_backward(self, block: Block, weight: Weight) -> Tensor:
        """The whole of a weight that autograd has saved by reference."""


def is_running(module: nn.Module) -> bool:
    """Whether it is part of the innermost block that is running, and so needs no gather of its own."""
    return bool(frames := thread.frames) and module in frames[-1].block.modules


def _outliving(output: object, weights: Container[Weight | None]) -> object:
    """A parameter that a module returns is about to be emptied; a view of it is not."""
    if isinstance(output, Tensor):
        return output.view(output.shape) if weight_of(output) in weights else output
    if isinstance(output, tuple | list) and type(output) in (tuple, list):
        return type(output)(_outliving(item, weights) for item in output)
    if isinstance(output, dict):
        for key in [key for key, value in output.items() if weight_of(value) in weights]:
            output[key] = _outliving(output[key], weights)
    return output
