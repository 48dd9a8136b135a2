"""What a chat's messages say of its conversation, which its tokens do not.

A template may render a reply differently once it is history, so the next turn's tokens need not go on from this one's.
Its messages do.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from kvdelta.engines.llamacpp.proxy.dialects import Json

_OPENING_ROLES = ("system", "developer")
_MOST_EARLIER = 256


@dataclass(frozen=True)
class History:
    """The place of one request in its conversation.

    Args:
        name: A digest of the request's tools and messages.
        earlier: The names that the conversation's earlier requests had, the latest first.
        ends_with_user: Whether the last message is a user's, and not a tool's result.
    """

    name: str
    earlier: tuple[str, ...]
    ends_with_user: bool

    @classmethod
    def of(cls, chat: Json) -> "History":
        digest, earlier = hashlib.sha256(json.dumps(chat.get("tools")).encode()), []
        for message in chat["messages"]:
            if message["role"] == "assistant":
                earlier.append(digest.hexdigest())
            # Clients drop old reasoning, and move their cache markers from one message to the next.
            digest.update(
                json.dumps([message["role"], _text(message.get("content")), message.get("tool_calls")]).encode()
            )
        return cls(digest.hexdigest(), tuple(earlier[::-1][:_MOST_EARLIER]), chat["messages"][-1]["role"] == "user")

    def follows(self, other: "History") -> bool:
        """Whether this is a later turn of the other's conversation, or the same turn again."""
        return other.name == self.name or other.name in self.earlier


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def with_other_question(chat: Json) -> Json | None:
    """Return another conversation's first request, with the same system prompt and tools. None if there are neither."""
    opening = []
    for message in chat["messages"]:
        if message["role"] not in _OPENING_ROLES:
            break
        opening.append(message)
    return (
        chat | {"messages": [*opening, {"role": "user", "content": "\ue000"}]} if opening or chat.get("tools") else None
    )
