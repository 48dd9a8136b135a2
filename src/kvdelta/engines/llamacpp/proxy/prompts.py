"""Which requests the proxy takes charge of, and what their prompts' tokens are."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdelta.engines.llamacpp.proxy import dialects
from kvdelta.engines.llamacpp.proxy.dialects import Json
from kvdelta.engines.llamacpp.proxy.upstream import Caller

Ids = NDArray[np.int32]

_MESSAGES = "/messages"
_CHATS: dict[str, Callable[[Json], Json]] = {
    "/chat/completions": dict,
    "/responses": dialects.from_responses,
    _MESSAGES: dialects.from_messages,
}
_COMPLETIONS = ("/completion", "/completions")
_MEDIA = ("image", "audio", "video", "file", "document")  # The type of every such part has one of these words.


def shared_length(a: Ids, b: Ids) -> int:
    count = min(len(a), len(b))
    differing = np.flatnonzero(a[:count] != b[:count])
    return int(differing[0]) if len(differing) else count


def _has_media(parts: Any) -> bool:
    """In a list of messages, of their parts, or of a tool's results."""
    return isinstance(parts, list) and any(
        any(word in str(part.get("type")) for word in _MEDIA)
        or _has_media(part.get("content"))
        or _has_media(part.get("output"))
        for part in parts
        if isinstance(part, dict)
    )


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
            body = json.loads(raw) if route in (*_CHATS, *_COMPLETIONS, "/infill") else None
        except (ValueError, RecursionError):
            return None
        return cls(route, raw, body) if isinstance(body, dict) and body else None

    @property
    def options(self) -> Json:
        """Later servers take their own options from `extra_params` in other dialects."""
        extra = self.body.get("extra_params")
        return self.body | extra if isinstance(extra, dict) else self.body

    @property
    def has_adapters(self) -> bool:
        return self.options.get("lora") is not None

    @property
    def wants_cache(self) -> bool:
        return self.options.get("cache_prompt") is not False

    @property
    def slot(self) -> int | None:
        return slot if type(slot := self.options.get("id_slot")) is int and slot >= 0 else None

    @property
    def is_anthropic(self) -> bool:
        return self.route == _MESSAGES

    async def tokens(self, caller: Caller) -> Ids | None:
        """None unless it is one prompt of text, for one reply. The server is left to say what is wrong with others."""
        body = self.body
        try:
            several = any(self.options.get(name) not in (None, 1) for name in ("n", "n_cmpl"))
            if several or self.route == "/infill" or _has_media(body.get("messages")) or _has_media(body.get("input")):
                return None
            if self.route in _CHATS:
                prompt = (await caller.call("/apply-template", _CHATS[self.route](body)))["prompt"]
            elif isinstance(prompt := body["prompt"], list) and not any(type(each) is int for each in prompt):
                (prompt,) = prompt
            if isinstance(prompt, dict):
                return None
            if isinstance(prompt, str) or not all(type(each) is int for each in prompt):
                prompt = (await caller.call("/tokenize", {"content": prompt, "add_special": True}))["tokens"]
            ids = np.array(prompt, np.int32)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
            return None
        return ids if len(ids) and ids.min() >= 0 else None

    def with_options(self, options: Json) -> bytes:
        """The client's own bytes, and then these fields. Of two with one name, the server takes the last."""
        if self.is_anthropic or "extra_params" in self.body:
            extra = self.body.get("extra_params")
            options = options | {"extra_params": (extra if isinstance(extra, dict) else {}) | options}
        return self.raw.rstrip()[:-1] + b"," + json.dumps(options).encode()[1:]
