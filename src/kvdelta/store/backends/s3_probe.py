"""Finding out which conditions an S3 server honours. Some accept a condition, and then ignore it."""

import enum
import logging
import secrets
from collections.abc import Callable

from kvdelta.errors import StoreError
from kvdelta.store.backends.s3_bucket import Bucket, Stored, error_code

_log = logging.getLogger(__name__)

_DENIED = ("AccessDenied", "403")
_REJECTED = ("NotImplemented", "InvalidArgument", "InvalidRequest", "MethodNotAllowed", "400", "405", "501")
_STALE = Stored(b"", f'"{"0" * 32}"')  # A version that no object ever had.


class Conditions(enum.Enum):
    NONE = enum.auto()
    PUT = enum.auto()
    PUT_AND_DELETE = enum.auto()


def probe(bucket: Bucket, folder: str) -> Conditions:
    """Try each condition on a scratch object in `folder`, both where it should fail and where it should hold."""
    key = folder + secrets.token_hex(8)

    def puts_are_conditional() -> bool:
        if bucket.put_if(key, None, b"exists") or bucket.put_if(key, _STALE, b"stale"):
            return False
        return bucket.put_if(key, bucket.get(key), b"current")

    def deletes_are_conditional() -> bool:
        if bucket.delete_if(key, _STALE):
            return False
        current = bucket.get(key)
        return current is not None and bucket.delete_if(key, current)

    try:
        bucket.put(key, b"first")
    except StoreError as error:
        if error_code(error.__cause__) not in _DENIED:
            raise
        # The credentials are read-only, which the write itself will report, or they cover only records and blobs.
        return Conditions.PUT
    try:
        if not _passes(puts_are_conditional, _REJECTED):
            return Conditions.NONE
        return Conditions.PUT_AND_DELETE if _passes(deletes_are_conditional, _REJECTED + _DENIED) else Conditions.PUT
    finally:
        try:
            bucket.delete(key)
        except StoreError as error:
            _log.info("The scratch object of a test of the bucket was not deleted: %s", error)


def _passes(check: Callable[[], bool], refusals: tuple[str, ...]) -> bool:
    """Return the result of a check, or False if the server refuses it.

    Any other error proves nothing, and is raised.
    """
    try:
        return check()
    except StoreError as error:
        if error_code(error.__cause__) not in refusals:
            raise
        return False
