"""Functions that `torch.compile` fuses on a GPU, and that run as they are written on a CPU.

A layer is compiled in the stretches between its matrix products and its attention. That gives the kernels of a
whole compiled layer, since nothing is fused into a product. But collectives, FSDP and the KV cache stay outside
the compiler, all layers share a few functions, and a backward pass keeps the same tensors compiled or not.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .fast_path import FastPath

Function = TypeVar("Function", bound=Callable)

_VARIANTS = 256  # of one function: each model's widths, each type and one row alone get their own


class MetaLaunches:
    """What stands for a GPU's kernel on meta tensors. A trace replaces `run`, to count it as one launch."""

    @staticmethod
    def run(function: Callable, *args: Any) -> Any:
        return function(*args)


def compiled(function: Function) -> Function:
    """Marks a function as one to fuse. It takes no part in autograd, and leaves its arguments alone.

    Its first argument is a tensor. A tensor of two or more dimensions has rows first, whose number may vary.
    """

    @wraps(function)
    def call(*args: Any) -> Any:
        device = args[0].device
        if not COMPILE.usable(device):
            return function(*args)
        if device.type == "meta":
            return MetaLaunches.run(function, *args)
        try:
            return _compile(function)(*map(_with_varying_rows, args))
        except torch._dynamo.exc.TorchDynamoException as error:
            COMPILE.give_up(device, error)
            return function(*args)

    return cast(Function, call)


def scratch(argument: Tensor) -> Tensor:
    """An argument to overwrite, which the caller needs no more. Compiled, the copy is never made."""
    return argument.clone() if torch.compiler.is_compiling() else argument


@cache
def _compile(function: Callable) -> Callable:
    fused = torch.compile(function, dynamic=False, fullgraph=True)
    config: Any = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _VARIANTS)
    return fused


def _with_varying_rows(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    tensor = argument.detach().contiguous()
    if tensor.ndim > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def _doubled(x: Tensor) -> Tensor:
    return x + x


def _check(device: torch.device) -> None:
    x = torch.arange(6.0, device=device).view(3, 2)
    torch.testing.assert_close(_compile(_doubled)(_with_varying_rows(x)), 2 * x)


COMPILE = FastPath("compile", _check)
