"""The exceptions that kvdelta raises for expected failures. Each message names the cause and the remedy."""


class KVDeltaError(Exception):
    """Base class of kvdelta's errors."""


class UsageError(KVDeltaError):
    """An argument, a setting or an input file cannot be used."""


class CacheError(KVDeltaError):
    """A cache is malformed, or of a kind that kvdelta cannot keep."""


class FrameError(KVDeltaError):
    """A frame is damaged, or is not a frame."""


class VersionError(KVDeltaError):
    """A later release of kvdelta wrote this file."""


class LimitError(KVDeltaError):
    """A size is beyond the stated limits, or beyond this machine's memory."""


class ModelError(KVDeltaError):
    """A model cannot be loaded, is the wrong one, or does not suit the predictor."""


class ProfileError(KVDeltaError):
    """A profile is missing or damaged."""


class StoreError(KVDeltaError):
    """A store cannot be reached, read or written."""


class EngineError(KVDeltaError):
    """An inference engine cannot be reached, or is set up in a way that kvdelta cannot serve."""


class StoreWarning(UserWarning):
    """A store could not serve or keep something, and the caller goes on without it."""


def cause_of(error: BaseException) -> str:
    """Describe an error for a message. kvdelta's own errors explain themselves, and any other needs its type."""
    return str(error) if isinstance(error, KVDeltaError) else repr(error)
