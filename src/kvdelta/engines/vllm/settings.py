"""The connector's `kv_connector_extra_config`, and what identifies the caches that a vLLM process makes."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvdelta.cache import Producer, Provenance
from kvdelta.errors import UsageError
from kvdelta.format.digests import file_digest
from kvdelta.io import files, units
from kvdelta.models.model import Model
from kvdelta.predictors.rung import Rung


@dataclass(frozen=True)
class Settings:
    store: str | list[str] = dataclasses.field(default_factory=lambda: str(files.cache_folder() / "store"))
    rung: str = "auto"
    model: str | None = None  # The checkpoint for the predictor, if transformers cannot load the one that vLLM serves.
    small_model: str | None = None
    namespace: str = ""
    accept: Provenance | None = None
    max_bytes: float | str | None = None
    max_pending_bytes: float | str = "1GB"
    wait_for_save: bool = False
    prefill_rate: float | None = None  # In tokens per second, in place of the measured one.

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Settings":
        kinds: dict[str, Any] = {
            "store": str | list,
            "max_bytes": int | float | str,
            "max_pending_bytes": int | float | str,
            "wait_for_save": bool,
            "prefill_rate": int | float,
        }
        known = [field.name for field in dataclasses.fields(cls)]
        for name, value in given.items():
            if name not in known:
                raise UsageError(f"kv_connector_extra_config has no setting {name!r}. Choose from {', '.join(known)}.")
            kind = kinds.get(name, str)
            if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
                wanted = getattr(kind, "__name__", kind)
                raise UsageError(f"kv_connector_extra_config has {name!r}: {value!r}. Give it as {wanted}.")
        settings = cls(**given)
        Rung.parse(settings.rung)
        settings.store_options()
        if settings.provenance not in ("exact", "recomputed", "lossy"):
            raise UsageError(f"accept is {settings.accept!r}. Choose exact, recomputed or lossy.")
        return settings

    @property
    def provenance(self) -> Provenance:
        return self.accept or self.parsed_rung.provenance

    @property
    def parsed_rung(self) -> Rung:
        return Rung.parse(self.rung)

    @property
    def pending_limit(self) -> float:
        return float(self.store_options()["max_pending_bytes"])

    def checkpoint(self, served: Any) -> Model:
        """The model that the predictor uses and that caches are keyed by. `served` is vLLM's `ModelConfig`."""
        if self.model and self.model != served.model:
            return Model(self.model)
        # vLLM notes the commit that a branch stood at when it started. The branch may have moved since.
        return Model(served.model, revision=getattr(served.revision, "resolved", served.revision))

    def store_options(self) -> dict[str, Any]:
        return {
            "namespace": self.namespace,
            "prefill_rate": self.prefill_rate,
            "max_bytes": None if self.max_bytes is None else units.cap_setting("max_bytes", self.max_bytes),
            "max_pending_bytes": self.max_pending_bytes
            and units.size_setting("max_pending_bytes", self.max_pending_bytes),
        }


def varied(producer: Producer, **changes: object) -> Producer:
    """A producer whose identity also covers `changes`, such as an adapter or a salt, so that its caches stay apart.

    Changes with false values are ignored.
    """
    if not any(changes.values()):
        return producer
    text = json.dumps([producer.identity, {name: x for name, x in changes.items() if x}], sort_keys=True, default=repr)
    return dataclasses.replace(producer, identity=hashlib.sha256(text.encode()).hexdigest())


class Adapters:
    """Identifies LoRA adapters by their files' contents. vLLM may reload an adapter's files without saying so."""

    def __init__(self) -> None:
        self._digests: dict[int, str | None] = {}

    def digest(self, lora: Any) -> str | None:
        """The digest of an adapter's files, or None if it is uncertain which weights vLLM holds.

        They are certain only for a local folder that has not changed since this adapter id was first seen.
        """
        folder, now = Path(lora.lora_path).expanduser(), None
        with contextlib.suppress(UsageError):
            now = file_digest(folder) if lora.lora_path and folder.is_dir() else None
        if self._digests.setdefault(lora.lora_int_id, now) != now:
            self._digests[lora.lora_int_id] = None
        return self._digests[lora.lora_int_id]
