"""The optional extra `transformers`, and the error that names it where it is missing."""

import contextlib
from collections.abc import Iterator

from kvdelta.errors import UsageError

_PACKAGES = ("torch", "transformers", "huggingface_hub")


class MissingExtra(UsageError, ImportError):
    """A call needs torch or transformers, which the base install leaves out."""


@contextlib.contextmanager
def needed(subject: str) -> Iterator[None]:
    """Turn a failure to import the extra's packages within the block into an error that says how to get them."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _PACKAGES:
            raise
        raise MissingExtra(
            f"{subject} needs torch and transformers, which the base install leaves out. "
            'Install the extra: pip install ".[transformers]" in kvdelta\'s folder.'
        ) from error
