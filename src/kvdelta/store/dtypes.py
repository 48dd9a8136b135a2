"""Which dtypes a reader is served when it asks for none."""

import json
import logging

import torch

from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.models import model_files
from kvdelta.models.model import Model

_log = logging.getLogger(__name__)


def no_narrower_than(model: Model | None) -> list[torch.dtype]:
    """Return the dtypes that are at least as wide as the one that a model loads in. No model computes in FP8."""
    smallest = 4 if model and _declared_dtype(model).endswith("float32") else 2
    return [dtype for dtype in FORMAT_OF if dtype.itemsize >= smallest]


def _declared_dtype(model: Model) -> str:
    if not isinstance(model.config, str):
        return str(model.loaded.dtype)
    if not (folder := model_files.local_folder(model.name, None)):
        return ""
    try:
        config = json.loads(files.read_bytes(folder / "config.json"))
    except (UsageError, ValueError) as error:
        _log.warning("The dtype of %s is unknown, so caches of 16 bits or more are served. %s", model.name, error)
        return ""
    return str(config.get("dtype") or config.get("torch_dtype"))
