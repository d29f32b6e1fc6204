"""Keeping out of torch.compile's way."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

F = TypeVar("F", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame
_active_compiler = _frames.get_eval_frame_callback


def _skip(function: F, its_calls: Any) -> F:
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, its_calls)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_compiled(function: F) -> F:
    """The compiler may still read through this function, but will not take it on by itself."""
    return _skip(function, its_calls=_frames._FrameAction.DEFAULT)


def hidden_from_compiler(function: F) -> F:
    """The same for all that it calls. Python runs a trace function inside compiled code too."""
    return _skip(function, its_calls=_frames._FrameAction.SKIP)


@never_compiled
def is_in_compiled_code() -> bool:
    """Being traced, or between two graphs, where it would compile any function that we called."""
    return is_compiling() or _active_compiler() is not None


def frames_compiled() -> int:
    """How many functions torch.compile has taken on in this process."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0)
