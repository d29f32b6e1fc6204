"""The one data set of the course."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def digits() -> tuple[Tensor, Tensor]:
    """1,797 handwritten digits, as [1797, 1, 8, 8] in 0 to 1, and their labels.

    They ship with scikit-learn, and come from E. Alpaydin and C. Kaynak's UCI data set.
    """
    pixels, labels = _read_digits()
    images = torch.tensor(pixels, dtype=torch.float32).reshape(-1, 1, 8, 8) / 16
    return images, torch.tensor(labels, dtype=torch.long)


def _read_digits() -> tuple[Any, Any]:
    """From scikit-learn's file if it is in its usual place, since the import takes seconds."""
    import numpy

    package = find_spec("sklearn")
    if package and package.origin:
        file = Path(package.origin).parent / "datasets/data/digits.csv.gz"
        if file.exists():
            rows = numpy.loadtxt(file, delimiter=",")
            return rows[:, :-1], rows[:, -1]
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)
