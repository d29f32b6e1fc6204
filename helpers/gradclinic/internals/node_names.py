"""The class names of graph nodes that we treat specially. torch promises none of them."""

OPAQUE = {"CopySlices": "a write through a view", "CppFunction": "written in C++"}
REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"
TRANSPOSE_OR_CAST = {"TBackward0", "ToCopyBackward0"}


def operation_in(name: str) -> str:
    """'Exp' for 'ExpBackward0'."""
    return name.partition("Backward")[0]


def torchs_operation_in(name: str) -> str:
    """'view' for 'ViewBackward0'. Empty for a custom Function, whose node has no number."""
    return operation_in(name).removeprefix("Unsafe").lower() if name[-1:].isdigit() else ""
