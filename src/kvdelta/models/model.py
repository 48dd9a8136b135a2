"""`Model`, a handle on a transformers model that loads the weights only when they are needed.

Its `info` is cached on disk, so a codec can usually check that it has the right model without loading it.
"""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kvdelta import extras
from kvdelta.arrays.tensors import torch_dtype
from kvdelta.cache.identity import ModelInfo
from kvdelta.cache.producer.describe import checkpoint_with_inactive_adapters, describe, name_of
from kvdelta.errors import KVDeltaError, ModelError, VersionError
from kvdelta.format import records
from kvdelta.io import files
from kvdelta.models import model_files
from kvdelta.models.config_file import loading

_log = logging.getLogger(__name__)
_MODEL_FILES = (".json", ".safetensors")
_MEMO_VERSION = "2"  # Raise it when `describe` comes to see more, so that what it said before is forgotten.


def load_model(name: str, dtype: torch.dtype | str = "auto", revision: str | None = None) -> Any:
    """Load a causal language model. Only safetensors weights are read, and no code from its repository is run."""
    with extras.needed("Loading a model"):
        from transformers import AutoModelForCausalLM

    with loading(f"the model {name}", name, revision):
        return AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, revision=revision, use_safetensors=True, trust_remote_code=False
        )


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    with extras.needed("Loading a tokenizer"):
        from transformers import AutoTokenizer

    with loading(f"the tokenizer of {name}", name, revision):
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes of a folder without one.
            raise ValueError("it has no vocabulary")
        return tokenizer


class Model:
    """A model by its hub id or folder, or one that the caller has already loaded.

    Args:
        revision: A branch, tag or commit on the hub.
        dtype: The dtype to load in, if not that of the model's files.
    """

    def __init__(
        self,
        name: files.StrPath,
        loaded: Any = None,
        tokenizer: Any = None,
        *,
        revision: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.name, self._revision, self._dtype = str(name), revision, dtype
        # The same files as loaded in each dtype. The key None is the default load.
        self._variants: dict[torch.dtype | None, Model] = {}
        with contextlib.suppress(OSError, RuntimeError):  # Not a usable folder: loading will say what is wrong.
            if self.name and (folder := Path(name).expanduser()).is_dir():
                self.name = str(folder.resolve())
        self._given = loaded is not None  # Whether the caller loaded the model, which may then differ from its files.
        self._loaded, self._tokenizer = loaded, tokenizer

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the weights only if the caller supplied them, since those may differ from the model's files."""
        return vars(self) | {"_variants": {}} | ({} if self._given else {"_loaded": None})

    @classmethod
    def wrap(cls, model: Any, tokenizer: Any = None) -> "Model":
        """Return a `Model` for a transformers model that the caller has loaded."""
        if not isinstance(model, torch.nn.Module):
            raise ModelError(
                f"Expected a loaded transformers model, not {type(model).__name__}. For a name, use from_pretrained."
            )
        commit = getattr(getattr(model, "config", None), "_commit_hash", None)
        return cls(name_of(model), model, tokenizer, revision=commit)

    @classmethod
    def of(cls, model: Any, tokenizer: Any = None) -> "Model":
        """Return a `Model` for a hub id, a folder or a loaded model. A `Model` is returned as it is."""
        if isinstance(model, Model):
            return model
        return cls(model) if isinstance(model, str | os.PathLike) else cls.wrap(model, tokenizer)

    @property
    def loaded(self) -> Any:
        if self._loaded is None:
            self._loaded = load_model(self.name, self._dtype or "auto", self._revision)
        return self._loaded

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            if self._given and not getattr(self._loaded, "name_or_path", ""):
                raise ModelError(f"{self.name} was not loaded by name, so its tokenizer is unknown. Pass `tokenizer=`.")
            self._tokenizer = load_tokenizer(self.name, self._revision)
        return self._tokenizer

    @property
    def config(self) -> Any:
        """The transformers config if the model is loaded. Otherwise its name, by which the config can be read."""
        return self._loaded.config if self._loaded is not None else self.name

    @property
    def given_dtype(self) -> torch.dtype | None:
        """The dtype of the caller's loaded model, or None for a model that was given by name."""
        return self._loaded.dtype if self._given else None

    def check_whole(self) -> None:
        """Raise `ModelError` for a caller's model with offloaded weights, from which nothing can be derived."""
        if self._given and any(
            weights.is_meta for weights in getattr(self._loaded, "base_model", self._loaded).parameters()
        ):
            raise ModelError(
                f"Some of {self.name}'s weights are offloaded. Load it whole, or use Codec.from_pretrained."
            )

    def in_dtype(self, dtype: torch.dtype) -> Any:
        """Return the loaded model if it has this dtype, and otherwise a copy or a new load that does."""
        if self.loaded.dtype == dtype:
            return self.loaded
        if self._given or self._dtype:
            return copy.deepcopy(self.loaded).to(dtype)
        return self.load_as(dtype)

    def load_as(self, dtype: torch.dtype) -> Any:
        """Load the model's files again, in this dtype."""
        return load_model(self.name, dtype, self._revision)

    def on(self, device: str) -> Any:
        """Move the loaded model to a device, and return it."""
        try:
            return self.loaded.to(device)
        except (RuntimeError, AssertionError) as error:  # torch asserts when it was built without the device.
            raise ModelError(
                f"Cannot move the model to {device!r}: {error}. Name a device such as cpu or cuda."
            ) from error

    def release(self) -> None:
        """Let go of the float weights, unless they are the caller's."""
        for model in (self, *self._variants.values()):
            if not model._given:
                model._loaded = None

    @functools.cached_property
    def info(self) -> ModelInfo:
        """The model's `ModelInfo`. It is cached on disk until the files change, so most runs load no weights."""
        return self._memoised(lambda: describe(self.loaded, self.name))

    def info_without_weights(self) -> ModelInfo:
        """Return `info`, holding one weight at a time. Files that transformers cannot load are known by their bytes."""
        from kvdelta.models import weightless

        load = functools.partial(load_model, self.name, self._dtype or "auto", self._revision)
        try:
            return self._memoised(lambda: weightless.describe_load(load, self.name))
        except ModelError:
            if not (path := model_files.local_folder(self.name, self._revision) or Path(self.name)).exists():
                raise
            return self._memoised(lambda: weightless.describe_files(path, self.name), "files")

    def _memoised(self, compute: Callable[[], ModelInfo], kind: str = "") -> ModelInfo:
        """Return the description that is cached on disk for these files, or else `compute` and cache it."""
        if memo := self._memo_path(kind):
            try:
                return records.from_json(ModelInfo, memo.read_bytes())
            except (OSError, ValueError, VersionError) as error:
                _log.debug("%s has no usable cached description, so its weights are read. %s", self.name, error)
        if self._given:
            return compute()
        # The files' own model is meant, whatever autocast or global hooks this thread happens to have.
        with torch.autocast("cpu", enabled=False):
            info = dataclasses.replace(compute(), doubt="")
        if memo := self._memo_path(kind):  # A model on the hub may only now have files.
            try:
                files.make_folder(memo.parent)
                files.write_bytes(memo, records.to_json(info).encode(), overwrite=True)
            except KVDeltaError as error:
                _log.warning("The description of %s was not cached, so each run will load it. %s", self.name, error)
        return info

    def current_info(self) -> ModelInfo:
        """Return `info`, but up to date if the caller has since changed its model, all of whose weights it reads."""
        if not self._given:
            return self.info
        return describe(self._loaded, self.name)

    def with_weights(self, digest: str) -> "Model | None":
        """Return this model, or a load of its files in another dtype, whichever has the weights with this digest.

        A load in a dtype that cannot hold every weight rounds some, and so changes both of `info`'s digests.
        """
        if digest == self.info.checkpoint or digest in (self.current_info().checkpoint, self._with_inactive_adapters):
            return self
        if self._find_variant(lambda info: info.checkpoint == self.info.checkpoint):
            return self._find_variant(lambda info: info.checkpoint == digest)
        return None

    def with_identity(self, digest: str, dtype: torch.dtype | None = None) -> "Model | None":
        """Do as `with_weights` does, but by identity or key, which cover the config too. `dtype` limits the loads."""
        own = self.current_info()
        if digest in (own.identity, own.key):
            return self
        if self._find_variant(lambda info: info.identity == own.identity):
            return self._find_variant(lambda info: digest in (info.identity, info.key), dtype)
        return None

    def is_source_of(self, own: str, other: str, dtype: torch.dtype | None) -> bool:
        """Whether the key `own` is that of a default load of its files, and `other` that of a load in `dtype`."""
        source = self._find_variant(lambda info: info.key == own)
        return bool(source and not source._dtype and self._find_variant(lambda info: info.key == other, dtype))

    def _find_variant(self, wanted: Callable[[ModelInfo], bool], dtype: torch.dtype | None = None) -> "Model | None":
        """Return the first load of the model's files, by dtype, whose `info` is `wanted`, or None.

        `info` is cached on disk, so each variant is loaded for this at most once on a machine.
        """
        if not self._variants and (folder := model_files.local_folder(self.name, self._revision)):
            usual = Model(self.name, revision=self._revision) if self._given or self._dtype else self
            others = [torch_dtype(each) for each in model_files.other_dtypes(folder)]
            self._variants = {
                each: usual for each in (None, *map(torch_dtype, model_files.DTYPES)) if each not in others
            }
            self._variants |= {each: Model(self.name, revision=self._revision, dtype=each) for each in others}
        for each, variant in self._variants.items():
            if dtype in (None, each):
                try:
                    if wanted(variant._info_then_release()):
                        return variant
                except ModelError as error:
                    _log.info("%s cannot be loaded in %s, so that load is no match. %s", self.name, each, error)
        return None

    def _info_then_release(self) -> ModelInfo:
        """Return `info`, without keeping weights that were loaded just for it."""
        loaded = self._loaded
        info, self._loaded = self.info, loaded
        return info

    @functools.cached_property
    def _with_inactive_adapters(self) -> str | None:
        return checkpoint_with_inactive_adapters(self._loaded) if self._given else None

    def _memo_path(self, kind: str) -> Path | None:
        """Return the file that caches the description. Its name changes whenever one of the model's files does."""
        if self._given or not (folder := model_files.local_folder(self.name, self._revision)):
            return None
        try:
            stats = [(x.name, x.stat()) for x in sorted(folder.iterdir()) if kind or x.suffix in _MODEL_FILES]
        except OSError:
            return None
        signature = repr([self.name, *((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats)])
        signature += str(self._dtype or "") + kind + _MEMO_VERSION
        return files.cache_folder() / "models" / f"{hashlib.sha256(signature.encode()).hexdigest()}.json"
