"""`kvdelta store warm` with a transformers model."""

import functools
from collections.abc import Sequence
from pathlib import Path

from kvdelta.engines import warming
from kvdelta.engines.transformers import tokenising
from kvdelta.engines.transformers.generation import generate
from kvdelta.engines.warming import UNSETTLED_TOKENS, Warmed
from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.io.progress import Progress
from kvdelta.models import prefill
from kvdelta.models.model import Model
from kvdelta.store import Store
from kvdelta.store.write import Saved


def _tokens(model: Model, role: str | None, path: Path) -> list[int]:
    """Return a file's tokens, bare or as a chat's first message. Raise `UsageError` if it is empty or too long."""
    tokenizer, limit = model.tokenizer, prefill.context_limit(model.loaded)

    def check_length(ids: list[int]) -> None:
        if limit and len(ids) >= limit:
            raise UsageError(f"{path} does not fit the model's context of {limit:,} tokens.")

    if limit:  # A huge file is refused after reading only its start.
        check_length(tokenising.first_tokens_of_file(tokenizer, path, limit))
    if not (text := files.read_text(path)).strip():
        raise UsageError(f"{path} is empty.")
    if role:
        text = tokenizer.apply_chat_template([{"role": role, "content": text}], tokenize=False)
    ids = list(tokenizer(text, add_special_tokens=not role)["input_ids"])
    check_length(ids)
    return ids


def warm(model: Model, store: Store, paths: Sequence[Path], role: str | None, pin: bool, track: Progress) -> Warmed:
    """Prefill and save each file, running only what the store lacks."""
    if role and not model.tokenizer.chat_template:
        raise UsageError(f"{model.name} has no chat template. Leave out --role.")

    def save(ids: list[int]) -> list[Saved | None]:
        checkpoints = [len(ids) - UNSETTLED_TOKENS] if len(ids) > UNSETTLED_TOKENS else []
        document = store.in_conversation(warming.name_of(model.name, ids))
        with prefill.quick_products(model.loaded):
            reply = generate(model.loaded, document, ids, max_new_tokens=1, do_sample=False, checkpoints=checkpoints)
        return [reply.saved]

    return warming.warm(store, paths, functools.partial(_tokens, model, role), save, pin, track)
