"""What one module holds itself. Torch's named_ methods give the same, several times slower."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy


def own_parameters(module: nn.Module) -> Iterable[tuple[str, nn.Parameter]]:
    return _each_once(module._parameters)


def own_buffers(module: nn.Module) -> Iterable[tuple[str, Tensor]]:
    return _each_once(module._buffers)


def own_children(module: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    return _each_once(module._modules)


def own_attributes(module: nn.Module, sorts: set[type]) -> list[tuple[str, Any]]:
    """The plain, public ones of exactly these types."""
    return [(k, v) for k, v in vars(module).items() if type(v) in sorts and k[0] != "_"]


def _each_once(members: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    """By its first name, and leaving out lazy tensors, which have no values yet."""
    if not members:
        return ()
    found: dict[int, tuple[str, Any]] = {}
    for name, member in members.items():
        if member is not None and not is_lazy(member):
            found.setdefault(id(member), (name, member))
    return found.values()
