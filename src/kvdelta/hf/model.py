"""A model by name, loaded only when its weights are needed."""

import contextlib
import copy
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kvdelta import files, records
from kvdelta.errors import KVDeltaError, ModelError
from kvdelta.identity import ModelInfo


def load_model(name: str, dtype: torch.dtype | str = "auto") -> Any:
    """Only safetensors weights are read, and no code from the model's repository is run."""
    from transformers import AutoModelForCausalLM

    with loading(f"the model {name}"):
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_safetensors=True, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with loading(f"the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes of a folder without one.
            raise ValueError("it has no vocabulary")
        return tokenizer


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers, the hub client and safetensors share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"Cannot load {what}: {cause}\nGive the hub id or the folder of a causal language model."
        ) from error


class Model:
    def __init__(self, name: files.StrPath, loaded: Any = None, tokenizer: Any = None) -> None:
        self.name = str(name)
        with contextlib.suppress(OSError, RuntimeError):  # Then it is no folder, and loading will say what is wrong.
            if self.name and (folder := Path(name).expanduser()).is_dir():
                self.name = str(folder.resolve())
        self._given, self._loaded, self._tokenizer = loaded is not None, loaded, tokenizer

    @classmethod
    def wrap(cls, model: Any, tokenizer: Any = None) -> "Model":
        if not isinstance(model, torch.nn.Module):
            raise ModelError(
                f"Expected a loaded transformers model, not {type(model).__name__}. For a name, use from_pretrained."
            )
        return cls(getattr(model, "name_or_path", "") or type(model).__name__, model, tokenizer)

    @classmethod
    def of(cls, model: Any, tokenizer: Any = None) -> "Model":
        """From a name or from a loaded model."""
        if isinstance(model, Model):
            return model
        return cls(model) if isinstance(model, str | os.PathLike) else cls.wrap(model, tokenizer)

    @property
    def loaded(self) -> Any:
        if self._loaded is None:
            self._loaded = load_model(self.name)
        return self._loaded

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            if self._given and not getattr(self._loaded, "name_or_path", ""):
                raise ModelError(f"{self.name} was not loaded by name, so its tokenizer is unknown. Pass `tokenizer=`.")
            self._tokenizer = load_tokenizer(self.name)
        return self._tokenizer

    @property
    def given_dtype(self) -> torch.dtype | None:
        return self._loaded.dtype if self._given else None

    def in_dtype(self, dtype: torch.dtype) -> Any:
        if self.loaded.dtype == dtype:
            return self.loaded
        if self._given:
            return copy.deepcopy(self.loaded).to(dtype)
        return load_model(self.name, dtype)

    def on(self, device: str) -> Any:
        try:
            return self.loaded.to(device)
        except (RuntimeError, AssertionError) as error:  # torch asserts when it was built without the device.
            raise ModelError(
                f"Cannot move the model to {device!r}: {error}. Name a device such as cpu or cuda."
            ) from error

    def release(self) -> None:
        """Let go of the float weights, unless they are the caller's."""
        if not self._given:
            self._loaded = None

    @functools.cached_property
    def info(self) -> ModelInfo:
        """Remembered for as long as the model's files stay untouched, so that most runs never load them."""
        if memo := self._memo():
            with contextlib.suppress(OSError, ValueError):
                return records.from_json(ModelInfo, memo.read_bytes())
        from kvdelta.hf.describe import describe

        info = describe(self.loaded, self.name)
        if memo := self._memo():
            with contextlib.suppress(KVDeltaError):
                files.make_folder(memo.parent)
                files.write_bytes(memo, records.to_json(info).encode(), overwrite=True)
        return info

    def current_info(self) -> ModelInfo:
        """The caller may have trained its own model, or switched its adapter, since `info` was taken."""
        if not self._given:
            return self.info
        from kvdelta.hf.describe import describe

        return describe(self._loaded, self.name)

    def _memo(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        if self._given:
            return None
        try:
            local = Path(self.name) / "config.json"
            config = local if local.is_file() else try_to_load_from_cache(self.name, "config.json")
            if not isinstance(config, str | Path):
                return None
            stats = [
                (path.name, path.stat())
                for path in sorted(Path(config).parent.iterdir())
                if path.suffix in (".json", ".safetensors")
            ]
        except (OSError, ValueError):
            return None
        signature = repr([self.name, *((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats)])
        return files.cache_folder() / "models" / f"{hashlib.sha256(signature.encode()).hexdigest()}.json"
