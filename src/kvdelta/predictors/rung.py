"""`Rung`: a predictor with its settings, such as `draft:128` or `linear@1.5`."""

import re
from dataclasses import dataclass, field
from typing import Any

from kvdelta.cache import Provenance
from kvdelta.errors import UsageError
from kvdelta.format import limits
from kvdelta.predictors.base import Method
from kvdelta.predictors.registry import PREDICTORS, QUANTISERS
from kvdelta.profiles.profile import Profile

_TEXT = re.compile(r"([^:@/]*)(?::([0-9]{1,9}))?(?:@([0-9]{1,2}(?:\.[0-9]+)?))?(?:/(.*))?")


@dataclass(frozen=True)
class Rung:
    predictor: str
    window: int | None = None
    top_k: int | None = None
    bits: float | None = None
    quantiser: str | None = None
    # Such a rung codes a compressed cache, and nothing else until its quantiser is asked for by name.
    is_resident_only: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        name = self.predictor
        if name not in PREDICTORS:
            raise UsageError(f"There is no predictor {name!r}. Choose one of {', '.join(PREDICTORS)}.")
        if self.window is not None and (
            self.method.suffix_means != "window" or type(self.window) is not int or self.window < 1
        ):
            raise UsageError(
                f"A window of {self.window!r} does not suit {name}. Only draft takes one: a positive number of tokens."
            )
        if self.top_k is not None and (
            self.method.suffix_means != "top_k" or type(self.top_k) is not int or not 0 < self.top_k <= limits.MAX_TOP_K
        ):
            raise UsageError(
                f"A top_k of {self.top_k!r} does not suit {name}. Only next-token takes one: 1 to {limits.MAX_TOP_K}."
            )
        if self.bits is not None or self.quantiser is not None:
            self._check_loss()
        elif self.method.in_segments:
            raise UsageError(f"{name} is always lossy. Give bits, as in {name}@1, or use layerwise to lose nothing.")

    def _check_loss(self) -> None:
        """Check `bits` and `quantiser`, and fill in the predictor's default quantiser."""
        name, bits = self.predictor, self.bits
        choices = [each.name for each in self.method.quantisers if not each.replaced_by]
        if not choices:
            lossy = ", ".join(other for other, method in PREDICTORS.items() if method.quantisers)
            raise UsageError(f"{name} has no lossy form. Leave out bits, or use one of {lossy}.")
        quantiser = choices[0] if self.quantiser is None else self.quantiser
        if self.method.lossy_successor:
            if quantiser != choices[0] and QUANTISERS.get(quantiser) in self.method.quantisers:
                raise self._no_longer_offered()
            object.__setattr__(self, "is_resident_only", self.quantiser is None)
            del choices[1:]
        object.__setattr__(self, "quantiser", quantiser)
        if quantiser in QUANTISERS and (replacement := QUANTISERS[quantiser].replaced_by):
            raise UsageError(
                f"The quantiser {quantiser!r} is no longer offered, though its frames still decode. "
                f"Use {replacement!r}, which is the default and loses less at the same rate."
            )
        if quantiser not in choices:
            raise UsageError(f"{name} has no quantiser {quantiser!r}. Choose one of {', '.join(choices)}.")
        if not isinstance(bits, int | float) or isinstance(bits, bool) or not 0.25 <= bits <= 4:
            raise UsageError(f"bits is {bits!r}. Give a number from 0.25 to 4, or leave it out to lose nothing.")
        if not QUANTISERS[quantiser].fitted and bits % 1:
            raise UsageError(f"TurboQuant cannot spend {bits} bits on a value. Ask for 1, 2, 3 or 4.")

    def check_writes_frames(self) -> None:
        """Raise `UsageError` if the rung is only for a compressed cache."""
        if self.is_resident_only:
            raise self._no_longer_offered()

    def _no_longer_offered(self) -> UsageError:
        return UsageError(
            f"Lossy {self.predictor} is no longer offered for storing caches, though its frames still decode. "
            f"Use {self.method.lossy_successor} with the same bits, which loses less and restores sooner. For frames "
            f"that a CompressedCache reads in place, name the quantiser {self.method.quantisers[0].name!r}."
        )

    @classmethod
    def parse(cls, text: str, **settings: Any) -> "Rung":
        """Parse `PREDICTOR[:N][@BITS][/QUANTISER]`, where N is a window or a top_k. `lossy` means `linear@1`.

        Any `settings` take the place of the text's.
        """
        found = _TEXT.fullmatch("linear@1" if text == "lossy" else str(text))
        if not found:
            raise UsageError(f"{text!r} is not a rung. Write one like linear, draft:128, linear@1.5 or static@4.")
        name, quantiser = found[1], found[4]
        count, bits = int(found[2]) if found[2] else None, float(found[3]) if found[3] else None
        suffix = "top_k" if PREDICTORS.get(name, Method).suffix_means == "top_k" else "window"
        written: dict[str, Any] = {suffix: count, "bits": bits, "quantiser": quantiser}
        return cls(name, **written | settings)

    def __str__(self) -> str:
        text = self.predictor
        if count := self.window or self.top_k:
            text += f":{count}"
        if self.bits:
            text += f"@{self.bits:g}"
        is_default = self.quantiser is None or self.quantiser == self.method.quantisers[0].name
        if not is_default or (self.bits and self.method.lossy_successor and not self.is_resident_only):
            text += f"/{self.quantiser}"
        return text

    @property
    def method(self) -> type[Method]:
        return PREDICTORS[self.predictor]

    @property
    def fit(self) -> str | None:
        """The kind of profile that this rung needs, or None if it needs no profile."""
        return self.method.fit_name(QUANTISERS[self.quantiser] if self.quantiser else None)

    def quantiser_for(self, profile: Profile | None) -> str | None:
        """Return the name of the quantiser that writes this rung's frames with this profile, if any does."""
        if self.method.learns:  # `auto` writes lossless frames until a store has fitted its profile.
            return None
        if self.quantiser and profile:
            return QUANTISERS[self.quantiser].for_profile(profile).name
        return self.quantiser

    @property
    def provenance(self) -> Provenance:
        """The best provenance that this rung's frames promise."""
        return "lossy" if self.bits else "recomputed" if self.method.recomputes else "exact"
