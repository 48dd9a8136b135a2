"""The connector's settings, from vLLM's `kv_connector_extra_config`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from kvdelta.cache import Provenance
from kvdelta.errors import UsageError
from kvdelta.io import files, units
from kvdelta.models.model import Model
from kvdelta.predictors.rung import Rung


def served_model(served: Any) -> Model:
    """Return the model that vLLM's `ModelConfig` names, at the commit that vLLM resolved. A branch may have moved."""
    return Model(served.model, revision=getattr(served.revision, "resolved", served.revision))


@dataclass(frozen=True)
class Settings:
    store: str | list[str] = dataclasses.field(default_factory=lambda: str(files.cache_folder() / "store"))
    rung: str = "auto"
    model: str | None = None  # The weights for the predictor, if transformers cannot load those that vLLM serves.
    small_model: str | None = None
    namespace: str = ""
    accept: Provenance | None = None
    max_bytes: int | float | str | None = None
    max_pending_bytes: int | float | str = "1GB"
    wait_for_save: bool = False
    prefill_rate: float | None = None  # In tokens per second, in place of the measured one.

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Settings":
        """Return the settings. Raise `UsageError` for any that is wrong, so that vLLM does not start."""
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"kv_connector_extra_config has no {unknown[0]!r}. Choose from {', '.join(known)}.")
        if given.get("accept") not in (None, *get_args(Provenance)):
            raise UsageError(f"accept is {given['accept']!r}. Choose exact, recomputed or lossy.")
        try:
            settings = msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"kv_connector_extra_config has a value of the wrong type. {error}.") from error
        settings.parsed_rung.check_writes_frames()
        settings.store_options()
        return settings

    @property
    def provenance(self) -> Provenance:
        """The worst provenance that may be loaded."""
        return self.accept or self.parsed_rung.provenance

    @property
    def parsed_rung(self) -> Rung:
        return Rung.parse(self.rung)

    @property
    def pending_limit(self) -> float:
        return float(self.store_options()["max_pending_bytes"])

    def source_model(self, served: Any) -> Model:
        """Return the model that the predictor uses. `served` is vLLM's `ModelConfig`."""
        return Model(self.model) if self.model and self.model != served.model else served_model(served)

    def store_options(self) -> dict[str, Any]:
        return {
            "namespace": self.namespace,
            "prefill_rate": self.prefill_rate,
            "max_bytes": None if self.max_bytes is None else units.cap_setting("max_bytes", self.max_bytes),
            "max_pending_bytes": self.max_pending_bytes
            and units.size_setting("max_pending_bytes", self.max_pending_bytes),
        }
