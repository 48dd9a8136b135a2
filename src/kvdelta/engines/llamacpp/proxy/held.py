"""What the proxy knows of a slot's contents. The server does not tell its tokens, short of saving it."""

from dataclasses import dataclass

from kvdelta.engines.llamacpp.proxy.prompts import Ids, shared_length
from kvdelta.engines.llamacpp.proxy.upstream import Caller

# A template may render the last few tokens of a prompt differently once they are history.
UNSETTLED_TOKENS = 8


@dataclass(frozen=True)
class Held:
    """Args:
    caller: With the credentials that it was made under.
    namespace: That of its API key.
    prompt: The last one that was sent to the slot.
    computed: How many of those tokens are sure to be there. A request may have been cut short.
    replied: How many unknown tokens may follow them.
    sound: If some rows were shifted: how many of the first are as a prefill would give them.
    inexact: How many of the first came from a lossy cache.
    floor: With windows or states, the position that was restored. The slot cannot go back beyond it.
    checkpointed: With windows or states, the deepest position that a store can resume at.
    """

    caller: Caller
    namespace: str
    prompt: Ids
    computed: int
    replied: int = 0
    sound: int | None = None
    inexact: int = 0
    floor: int = 0
    checkpointed: int = 0

    @property
    def size(self) -> int:
        return len(self.prompt) + self.replied

    def shared(self, ids: Ids) -> int:
        return min(shared_length(self.prompt, ids), self.computed)

    def is_continued_by(self, ids: Ids) -> bool:
        return shared_length(self.prompt, ids) >= max(len(self.prompt) - UNSETTLED_TOKENS, len(self.prompt) // 2, 1)

    def usable(self, ids: Ids, needs_checkpoints: bool) -> int:
        """About how many tokens the server would reuse. A prompt that goes on is taken to repeat the reply."""
        shared = self.shared(ids)
        if shared < self.floor or (needs_checkpoints and not self.is_continued_by(ids)):
            return 0
        return min(self.size, len(ids)) if shared == len(self.prompt) else shared
