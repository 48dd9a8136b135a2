"""The conversation behind `kvdelta chat`: each turn restores its prefix from a store, and runs a transformers model."""

import itertools
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import TextStreamer

from kvdelta.cache import Provenance
from kvdelta.engines.transformers.generation import generate
from kvdelta.engines.transformers.transcript import Transcript, Turn
from kvdelta.errors import UsageError
from kvdelta.models import prefill
from kvdelta.store import Store


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)


def _shared_length(ours: list[int], theirs: list[int]) -> int:
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))))


@dataclass
class Chat:
    model: Any
    tokenizer: Any
    store: Store
    transcript: Transcript
    system: str | None
    max_new_tokens: int
    temperature: float
    compressed: bool = False
    provenance: Provenance | None = None
    # The transcript records the model's name and the store's locations with each turn.
    model_name: str | None = None
    locations: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.system is None and self.transcript.turns:
            self.system = self.transcript.turns[-1].system
        names = (turn.conversation for turn in self.transcript.turns if turn.conversation)
        self._name = next(names, None) or f"chat {secrets.token_hex(16)}"
        # Each turn's cache then replaces the previous turn's, even if the template renders an old reply differently.
        self.store = self.store.in_conversation(self._name)

    def reply(self, text: str, show: Callable[[str], None], tell: Callable[[str], None]) -> None:
        """Stream the answer's text to `show`, and pass status lines, such as the tokens restored, to `tell`."""
        first, prompt = self._fit_context(text, tell)
        # The next turn is sure to share the prompt up to the end of this message, and other chats share it up to the
        # start of the first. So checkpoints go at those two places.
        message_end = _shared_length(prompt, self._render(self.transcript.turns[first:], text, with_opening=False))
        system_end = _shared_length(self._render([], "a"), self._render([], "1")) if self.system else 0
        options: dict[str, Any] = {
            "do_sample": self.temperature > 0,
            "max_new_tokens": self.max_new_tokens,
            "compressed": self.compressed,
            "provenance": self.provenance,
            "checkpoints": [position for position in (system_end, message_end) if position],
        }
        if self.temperature > 0:
            options["temperature"] = self.temperature
        if not self.tokenizer.chat_template:
            options |= {"stop_strings": ["\nUser:"], "tokenizer": self.tokenizer}
        with prefill.quick_products(self.model):
            result = generate(self.model, self.store, prompt, streamer=_Streamer(self.tokenizer, show), **options)
        new = result.sequences[0, len(prompt) :]
        answer = self.tokenizer.decode(new, skip_special_tokens=True).removesuffix("\nUser:")
        self.transcript.append(
            Turn(text, answer, first, self.system, None, self.model_name, self._name, self.locations)
        )
        show("\n")
        why = f": {result.reason}" if result.reason and not result.reused_tokens else ""
        cut = f"; the reply stopped at its limit of {len(new):,}" if len(new) == self.max_new_tokens else ""
        tell(f"[{result.reused_tokens:,} of {len(prompt):,} tokens restored{why}{cut}]")

    def _fit_context(self, text: str, tell: Callable[[str], None]) -> tuple[int, list[int]]:
        """Return the index of the first turn that fits in the context, and the prompt from that turn on.

        At the context limit the older half of the turns is dropped at once, because each cut costs a new prefill.
        """
        turns, limit = self.transcript.turns, prefill.context_limit(self.model)
        first = before = min(max(turns[-1].first, 0), len(turns)) if turns else 0
        while len(prompt := self._render(turns[first:], text)) + self.max_new_tokens > (limit or float("inf")):
            if first == len(turns):
                raise UsageError(
                    f"This message takes {len(prompt):,} tokens and its reply up to {self.max_new_tokens:,}, but the "
                    f"model's context is {limit:,}. Shorten it, or lower --max-new-tokens."
                )
            first += (len(turns) - first + 1) // 2
        if first > before:
            tell(
                f"[The context of {limit:,} tokens is full. "
                f"The model no longer sees the first {first:,} turns; the transcript keeps them.]"
            )
        return first, prompt

    def _render(self, turns: list[Turn], text: str, with_opening: bool = True) -> list[int]:
        """Return the prompt for these turns and a new message. `with_opening` adds the tokens that open a reply."""
        said = [("system", self.system)] if self.system else []
        said += [pair for turn in turns for pair in (("user", turn.user), ("assistant", turn.assistant))]
        said.append(("user", text))
        if not self.tokenizer.chat_template:
            plain = "".join(f"{role.title()}: {words}\n" for role, words in said)
            return list(self.tokenizer(plain + "Assistant:" * with_opening)["input_ids"])
        messages = [{"role": role, "content": self._as_text(words)} for role, words in said]
        rendered = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=with_opening)
        return list(self.tokenizer(rendered, add_special_tokens=False)["input_ids"])

    def _as_text(self, words: str) -> str:
        """Break up special tokens in a message with a zero-width space, so that they are tokenized as plain text."""
        for token in self.tokenizer.added_tokens_decoder.values():
            if token.special:
                words = words.replace(token.content, f"{token.content[0]}\u200b{token.content[1:]}")
        return words
