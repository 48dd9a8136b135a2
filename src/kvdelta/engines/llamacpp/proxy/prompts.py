"""Which requests the proxy takes charge of, and what their prompts' tokens are."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvdelta.engines.llamacpp.client import Caller, Refused
from kvdelta.engines.llamacpp.proxy import dialects, history
from kvdelta.engines.llamacpp.proxy.dialects import Json
from kvdelta.engines.llamacpp.proxy.history import History

Ids = NDArray[np.int32]

_MESSAGES = "/messages"
_CHATS: dict[str, Callable[[Json], Json]] = {
    "/chat/completions": dict,
    "/responses": dialects.from_responses,
    _MESSAGES: dialects.from_messages,
}
_COMPLETIONS, _INFILL = ("/completion", "/completions"), "/infill"
_REPLY_LIMITS = ("n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens")
_MEDIA = ("image", "audio", "video", "file", "document")  # The type of every such part has one of these words.


def shared_length(a: Ids, b: Ids) -> int:
    count = min(len(a), len(b))
    differing = np.flatnonzero(a[:count] != b[:count])
    return int(differing[0]) if len(differing) else count


def _without_media(parts: Any) -> Any:
    """Replace each image or sound by a text of its digest, in a list of messages, their parts, or a tool's results."""
    if isinstance(parts, list):
        return list(map(_without_media, parts))
    if not isinstance(parts, dict):
        return parts
    if any(word in str(parts.get("type")) for word in _MEDIA):
        return {"type": "text", "text": hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]}
    return parts | {name: _without_media(parts[name]) for name in ("content", "output") if name in parts}


def is_completion(path: str) -> bool:
    return path.removeprefix("/v1") in (*_CHATS, *_COMPLETIONS, _INFILL)


class PromptTokens(NamedTuple):
    """The tokens of one prompt.

    Attributes:
        is_exact: False if they only resemble the server's, enough to find the same conversation again.
        history: What its messages say of its conversation, if it is a chat.
    """

    ids: Ids
    is_exact: bool
    history: History | None = None


@dataclass(frozen=True)
class Prompt:
    """A request for a completion, in any of the server's dialects."""

    route: str
    raw: bytes
    body: Json

    @classmethod
    def parse(cls, path: str, raw: bytes) -> "Prompt | None":
        route = path.removeprefix("/v1")
        try:
            body = json.loads(raw) if is_completion(path) else None
        except (ValueError, RecursionError):
            return None
        return cls(route, raw, body) if isinstance(body, dict) and body else None

    def _options(self, is_old_build: bool = False) -> Json:
        """Return the fields that the server takes its own options from, which depends on the dialect."""
        extra = self.body.get("extra_params")
        extra = (
            extra if isinstance(extra, dict) and self.route in (_MESSAGES, "/responses") and not is_old_build else {}
        )
        passed_on = {name: self.body[name] for name in ("max_tokens", "id_slot") if name in self.body}
        return (passed_on if self.is_anthropic else self.body) | extra

    def scales(self, count: int, is_old_build: bool) -> tuple[float, ...] | None:
        """Return the scale of each of the server's `count` adapters, or None if the request leaves them to the server.

        Raises `ValueError` if they are not written plainly.
        """
        if not (named := self._options(is_old_build).get("lora")):
            return None
        try:
            given = {each["id"]: each.get("scale", 0) for each in named}
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError from error
        if not all(type(id_) is int and type(x) in (int, float) and abs(x) < 1e30 for id_, x in given.items()):
            raise ValueError
        return tuple(float(np.float32(given.get(id_, 0))) for id_ in range(count))

    @property
    def wants_cache(self) -> bool:
        return self._options().get("cache_prompt") is not False

    @property
    def asks_for_shifts(self) -> bool:
        return bool(self._options().get("n_cache_reuse"))

    @property
    def has_several_replies(self) -> bool:
        return any(self._options().get(name) not in (None, 1) for name in ("n", "n_cmpl"))

    @property
    def longest_reply(self) -> float:
        limits = (self._options().get(name) for name in _REPLY_LIMITS)
        return max((limit for limit in limits if type(limit) is int and limit >= 0), default=math.inf)

    @property
    def slot(self) -> int | None:
        return slot if type(slot := self._options().get("id_slot")) is int and slot >= 0 else None

    @property
    def is_anthropic(self) -> bool:
        return self.route == _MESSAGES

    async def read(self, caller: Caller, is_old_build: bool, most: int) -> list[PromptTokens]:
        """Return the tokens of the request's first `most` prompts. The server is left to refuse a faulty request."""
        try:
            if self.route in _CHATS:
                return [await self._read_chat(caller, is_old_build)]
            if self.route == _INFILL:
                parts = [self.body.get(name) for name in ("input_extra", "input_prefix", "prompt", "input_suffix")]
                return [PromptTokens(await _tokenize(caller, json.dumps(parts, ensure_ascii=False)), False)]
            prompt = self.body["prompt"]
            is_list = isinstance(prompt, list) and prompt and not any(type(each) is int for each in prompt)
            return [await _read_plain(caller, each) for each in (prompt[:most] if is_list else [prompt])]
        except (Refused, LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
            return [PromptTokens(np.zeros(0, np.int32), False)]

    async def _read_chat(self, caller: Caller, is_old_build: bool) -> PromptTokens:
        text = self.body | {
            name: _without_media(self.body[name]) for name in ("messages", "input") if name in self.body
        }
        chat = self._as_chat(text, is_old_build)
        return PromptTokens(await _rendered(caller, chat), text == self.body, History.of(chat))

    def _as_chat(self, body: Json, is_old_build: bool) -> Json:
        chat = _CHATS[self.route](body)
        return dialects.without_tool_references(chat) if is_old_build and self.is_anthropic else chat

    async def system_length(self, caller: Caller, is_old_build: bool, ids: Ids) -> int:
        """Return how many of a chat's tokens any other with the same system prompt and tools would share."""
        other = history.with_other_question(self._as_chat(self.body, is_old_build))
        try:
            return shared_length(ids, await _rendered(caller, other)) if other else 0
        except (Refused, LookupError, ValueError):  # A template may refuse such a chat.
            return 0

    def with_options(self, options: Json) -> bytes:
        """Return the client's own bytes with these fields added. Of two with one name, the server takes the last."""
        if self.is_anthropic or "extra_params" in self.body:
            extra = self.body.get("extra_params")
            options = options | {"extra_params": (extra if isinstance(extra, dict) else {}) | options}
        return self.raw.rstrip()[:-1] + b"," + json.dumps(options).encode()[1:]


async def _rendered(caller: Caller, chat: Json) -> Ids:
    return await _tokenize(caller, (await caller.call("/apply-template", chat))["prompt"])


async def _read_plain(caller: Caller, prompt: Any) -> PromptTokens:
    if isinstance(prompt, dict):  # It has media.
        return PromptTokens(await _tokenize(caller, prompt["prompt_string"]), False)
    return PromptTokens(await _tokenize(caller, prompt), True)


async def _tokenize(caller: Caller, prompt: Any) -> Ids:
    if isinstance(prompt, str) or not all(type(each) is int for each in prompt):
        prompt = (await caller.call("/tokenize", {"content": prompt, "add_special": True}))["tokens"]
    ids = np.array(prompt, np.int32)
    if ids.min() < 0:
        raise ValueError("A token is negative.")
    return ids
