"""A tensor's three facts. They are read from attributes that every framework's arrays have, and never sync."""

from typing import Any, NamedTuple

_SPELLINGS = {
    "long": "int64",
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bool_": "bool",
    "int": "int32",
}


class Triple(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device: str | None = None  # a traced JAX array has none

    def __str__(self) -> str:
        return " ".join(filter(None, (str(self.shape), self.dtype, self.device)))


def dtype_name(dtype: Any) -> str:
    name = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).rpartition(".")[2]
    return _SPELLINGS.get(name, name)


def device_of(array: Any) -> str | None:
    if not hasattr(array, "sharding" if hasattr(array, "aval") else "device"):
        return None if hasattr(array, "aval") else "cpu"
    if not hasattr(array, "aval"):
        return str(array.device)
    first, *others = sorted(array.devices(), key=lambda device: device.id)
    platform = first.platform.replace("gpu", "cuda")
    return platform if others else f"{platform}:{first.id}"


def triple_of(array: Any) -> Triple:
    return Triple(tuple(array.shape), dtype_name(array.dtype), device_of(array))
