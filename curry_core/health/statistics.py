"""The statistics, written once for any array library `xp`. They reduce on the device, in float32."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

ROWS = 128
CHANNELS = 512
BLOCK = 64
ACTIVATIONS = ("relu", "smooth_relu", "tanh", "sigmoid")


def _stride(length: int, most: int) -> int:
    return -(-length // most) | (length > most)  # odd, so that it doesn't always meet the same position


def block_of(matrix: Any) -> Any:
    """A fixed part of a weight, at most 64 by 64: all that is copied to measure an update."""
    wide = matrix.shape[0] < matrix.shape[-1] and len(matrix.shape) > 2
    flat = (
        matrix
        if len(matrix.shape) == 2
        else matrix.reshape(-1, matrix.shape[-1])
        if wide
        else matrix.reshape(matrix.shape[0], -1)
    )
    return flat[:: _stride(flat.shape[0], BLOCK), :: _stride(flat.shape[1], BLOCK)]


def rows_of(activation: Any, channels: int | None = CHANNELS) -> Any:
    """Rows spread over the batch and its positions, channels last."""
    flat = activation.reshape(-1, activation.shape[-1])
    return flat[:: _stride(flat.shape[0], ROWS), :channels]


def quiet_of(kind: str, values: Any) -> Any:
    """Where a unit is off. A smooth ReLU is given by its input, the others by their output."""
    return values < -4 if kind == "smooth_relu" else values <= 0


def saturated_of(kind: str, values: Any) -> Any:
    """Where the derivative is under 1% of its maximum."""
    return values * values > 0.99 if kind == "tanh" else values * (1 - values) < 0.0025


def effective_rank(matrix: Any) -> Any:
    """The participation ratio of the squared singular values, which needs no decomposition."""
    scaled = matrix / (abs(matrix).max() + 1e-30)
    gram = scaled @ scaled.T if matrix.shape[0] < matrix.shape[1] else scaled.T @ scaled
    return (scaled * scaled).sum() ** 2 / ((gram * gram).sum() + 1e-30)


def linear_cka(a: Any, b: Any) -> Any:
    """Without each row's similarity to itself, which would make any two wide groups look alike."""
    a, b = (x / (abs(x).max() + 1e-30) for x in (a - a.mean(0), b - b.mean(0)))

    def alike(x: Any, y: Any) -> Any:
        return ((x.T @ y) ** 2).sum() - ((x * x).sum(1) * (y * y).sum(1)).sum()

    return alike(a, b) / (abs(alike(a, a) * alike(b, b)) ** 0.5 + 1e-30)


def activation_statistics(kind: str, rows: Any, deep: bool) -> Iterator[tuple[str, Any]]:
    yield "rows", rows.shape[0]
    if kind in ("tanh", "sigmoid"):
        yield "saturated", saturated_of(kind, rows).sum() / rows.shape[1]
    else:
        yield "quiet_by_channel", quiet_of(kind, rows).sum(0)
    if deep:
        yield "output_rank", effective_rank(rows - rows.mean(0))


def group_statistics(layer: str, rows: Any, groups: dict[str, tuple[int, int]]) -> Iterator[tuple[str, Any]]:
    for (a, (a0, a1)), (b, (b0, b1)) in itertools.combinations(groups.items(), 2):
        if rows.shape[0] >= 16 and max(a1, b1) <= rows.shape[1]:
            yield f"{layer}: {a} and {b}", linear_cka(rows[:, a0:a1], rows[:, b0:b1])


class Packet:
    """Statistics by (name, layer), which leave the device as one vector."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str, Any], Any] = {}

    def add(self, layer: Any, statistics: Any) -> None:
        self.entries |= {(name, layer): value for name, value in statistics}

    def pack(
        self, flatten: Callable[[list[Any]], Any]
    ) -> tuple[Any, Callable[[np.ndarray], dict[tuple[str, Any], Any]]]:
        """The vector, and what reads it on the host. `flatten` joins arrays into one of float32."""
        plain = {key: value for key, value in self.entries.items() if not hasattr(value, "shape")}
        shapes = {key: tuple(value.shape) for key, value in self.entries.items() if key not in plain}

        def unpack(vector: np.ndarray) -> dict[tuple[str, Any], Any]:
            found, start = dict(plain), 0
            for key, shape in shapes.items():
                size = 1 if not shape else shape[0] * (shape[1] if len(shape) > 1 else 1)
                found[key] = vector[start : start + size].reshape(shape) if shape else vector[start]
                start += size
            return found

        return flatten([self.entries[key] for key in shapes]), unpack
