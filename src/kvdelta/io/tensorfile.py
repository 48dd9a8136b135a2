"""safetensors files, with failures turned into kvdelta's errors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from kvdelta.errors import KVDeltaError, UsageError
from kvdelta.io import files


@contextmanager
def opened(path: Path, error: type[KVDeltaError], remedy: str) -> Iterator[Any]:
    """Open a safetensors file. Damage, or a `ValueError` in the block, raises `error` with `remedy`."""
    with files.reporting("read", path):
        path.open("rb").close()  # safetensors does not say why a file cannot be opened.
        try:
            with safetensors.safe_open(path, "pt") as file:
                yield file
        except (safetensors.SafetensorError, ValueError) as cause:
            raise error(f"{path} is damaged or of another kind ({cause}). {remedy}") from cause


def read_all(file: Any) -> dict[str, Tensor]:
    """Return every tensor of an open file. Any that is not aligned is copied, since the kernels need that."""
    names = file.keys()
    mapped = {name: file.get_tensor(name) for name in names}
    return {name: x.clone() if x.data_ptr() % x.itemsize else x for name, x in mapped.items()}


def write(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file. Tensors that share memory are copied first, as safetensors requires."""
    owners: set[int] = set()
    separate = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        separate[name] = tensor.clone() if tensor.data_ptr() in owners else tensor
        owners.add(tensor.data_ptr())
    try:
        safetensors.torch.save_file(separate, path, metadata)
    except safetensors.SafetensorError as cause:
        raise UsageError(f"Cannot write in {path.parent}: {cause}. Check its permissions and free space.") from cause
