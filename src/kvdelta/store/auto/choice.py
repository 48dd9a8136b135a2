"""How `auto` chooses: the smallest rung that restores several times sooner than a prefill, or else the quickest.

Conversations that have gone cold move on to the smallest rung that still beats a prefill.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvdelta.predictors.sequential import Sequential

LEAD = 4  # How many times sooner than the prefill a restore should be.
COLD_LEAD = (
    1.25  # The same for a cold conversation. The margin allows for a busier machine than the one that was timed.
)
_WORTH_SWITCHING = 0.995  # A rung must be under this share of the current size, since switching recodes everything.
_WORTH_CHOOSING_AGAIN = 1.5  # How much quicker prefills must have become since the last choice.


class Option(NamedTuple):
    """A rung as measured on a store's own chunks. Sizes and times are for one token."""

    rung: str
    profile: str | None
    bytes: float
    decode_seconds: float
    transfer_seconds: float

    @property
    def rate(self) -> float:
        """The tokens per second of a restore, which fetches the next chunks while it decodes."""
        return 1 / max(self.decode_seconds, self.transfer_seconds)

    def leads(self, prefill_rate: float | None, lead: float = LEAD) -> bool:
        """Whether a restore would be at least `lead` times quicker than a prefill, or no prefill has been timed."""
        return prefill_rate is None or self.rate >= lead * prefill_rate

    def leaves_time(self, prefill_rate: float | None) -> bool:
        """Whether a rung that is smaller, but slower to decode, could still be chosen for some conversations."""
        return self.leads(prefill_rate, COLD_LEAD) or self.transfer_seconds > self.decode_seconds


class Choice(NamedTuple):
    """What `auto` chose for one model, and from which measurements. `str(choice)` says why."""

    prefill_rate: float | None  # In tokens per second. None if no prefill had been timed.
    options: Sequence[Option]  # The first is the rung that was in use.

    @classmethod
    def from_fields(cls, fields: Sequence[Any]) -> "Choice":
        return cls(fields[0], [Option(*each[: len(Option._fields)]) for each in fields[1]])

    @property
    def chosen(self) -> Option:
        leading = [option for option in self.options if option.leads(self.prefill_rate)]
        if not leading:
            return max(self.options, key=lambda option: option.rate)
        smallest = min(leading, key=lambda option: option.bytes)
        return smallest if smallest.bytes < _WORTH_SWITCHING * leading[0].bytes else leading[0]

    @property
    def cold(self) -> Option:
        """The option for conversations that have gone cold: the smallest that still beats a prefill."""
        chosen, beating = self.chosen, (each for each in self.options if each.leads(self.prefill_rate, COLD_LEAD))
        smallest = min(beating, key=lambda option: option.bytes, default=chosen)
        return smallest if smallest.bytes < _WORTH_SWITCHING * chosen.bytes else chosen

    @property
    def too_slow(self) -> set[str]:
        """The rungs that are too slow even for a cold conversation."""
        slow = {option.rung for option in self.options if not option.leads(self.prefill_rate, COLD_LEAD)}
        return slow - {self.chosen.rung, self.cold.rung}

    def outrun_by(self, prefill_rate: float | None) -> bool:
        """Whether the engine has become so much quicker that another rung would be chosen."""
        if prefill_rate is None or prefill_rate < _WORTH_CHOOSING_AGAIN * (self.prefill_rate or 0):
            return False
        other = self._replace(prefill_rate=prefill_rate)
        return (other.chosen.rung, other.cold.rung) != (self.chosen.rung, self.cold.rung)

    def __str__(self) -> str:
        chosen = self.chosen
        if chosen.rung == Sequential.name:
            why = "it is lossy, and bits were asked for"
        elif self.prefill_rate is None:
            why = "the smallest, since no prefill has been timed"
        else:
            target = f"{LEAD}x sooner than a prefill at {self.prefill_rate:,.0f} tokens/s"
            leads = chosen.leads(self.prefill_rate)
            why = f"the smallest that restores {target}" if leads else f"the quickest, since none restores {target}"
        if (cold := self.cold).rung != chosen.rung:
            why += f"; cold conversations move to {cold.rung}, which still beats it"
        by_rung = {option.rung: option for option in [*self.options, cold, chosen]}
        figures = (f"{x.rung} takes {x.bytes:,.0f} bytes a token at {x.rate:,.0f} tokens/s" for x in by_rung.values())
        return f"{chosen.rung}: {why} ({'; '.join(figures)})"
