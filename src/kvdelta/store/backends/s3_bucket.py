"""Requests to one S3 bucket: backing off, reporting errors, and finding out whether a conditional write was applied."""

import random
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import urllib3.exceptions
from botocore import exceptions
from botocore.parsers import ResponseParserError

from kvdelta.io.recent import Recent
from kvdelta.store.backends.remote import REMEMBERED_RECORDS
from kvdelta.store.backends.server import UNREACHABLE, Diagnosis, PerProcess, Server

_ABSENT = ("NoSuchKey", "404")
_CONDITION_FAILED = ("PreconditionFailed", "ConditionalRequestConflict", "412", "409", *_ABSENT)

_PAUSE_SECONDS = 1.0  # The shortest pause. R2 takes one write a second to a key.
_WRITE_PAUSES, _READ_PAUSES = 6, 3  # Fewer for a read, since an engine may be waiting for it.
_JITTER = random.SystemRandom()  # Leaves the program's own generator alone, and differs between forked workers.

# A record's metadata lists random ids of the latest writes to it, newest first.
_WRITES, _WRITES_KEPT = "kvdelta-writes", 8

_ERRORS = (
    exceptions.BotoCoreError,
    exceptions.ClientError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,  # botocore lets some through while a body is read, such as those of TLS.
    ValueError,
)
_BROKEN_BODY = (exceptions.IncompleteReadError, exceptions.ResponseStreamingError, urllib3.exceptions.HTTPError)
_REMEDIES = {
    ("NoSuchBucket",): "Create the bucket, or correct its name in the store's URL.",
    ("AccessDenied", "403"): "Use credentials that may list, get, put and delete everything under the store's prefix.",
    ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "Unauthorized", "401"): (
        "The credentials are wrong or have expired. Correct or renew them."
    ),
    ("AuthorizationHeaderMalformed", "PermanentRedirect", "301"): "Give the bucket's own region in the store's URL.",
    ("RequestTimeTooSkewed",): "Set this machine's clock.",
}


class Stored(NamedTuple):
    body: bytes
    tag: str  # The ETag. It cannot be worked out from the body in an encrypted bucket.
    writes: tuple[str, ...] = ()


class _Reply(NamedTuple):
    fields: Any  # None if the request failed in an expected way.
    repeated: bool  # Whether it was sent more than once.


def error_code(error: BaseException | None) -> str:
    """Return the server's name for an error, or "" if the error is not a server's answer."""
    return str(error.response.get("Error", {}).get("Code")) if isinstance(error, exceptions.ClientError) else ""


def _is_throttling(error: Any) -> bool:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    has_no_code = error.operation_name == "HeadObject"  # Its reply has no body to hold one.
    return bool(status == 429 or (status == 503 and (has_no_code or error_code(error).startswith("SlowDown"))))


def _diagnose(error: Exception) -> Diagnosis:
    if isinstance(error, exceptions.ClientError):
        if _is_throttling(error):
            return Diagnosis("The server keeps asking for fewer requests. Try again later, or with fewer writers.")
        remedies = (remedy for codes, remedy in _REMEDIES.items() if error_code(error) in codes)
        return Diagnosis(next(remedies, "Check the server's status or its log."))
    if isinstance(error, _BROKEN_BODY):
        return Diagnosis("The reply broke off. Try again, and check the network if it keeps happening.")
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return UNREACHABLE
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        # Looking for credentials can take seconds, so it is not done for every request.
        return Diagnosis("Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.", outage=True)
    return Diagnosis("Check the store's URL and this machine's AWS settings.", outage=True)


class Bucket:
    def __init__(self, name: str, label: str, new_client: Callable[[], Any], password: str | None) -> None:
        self._name, self._client = name, PerProcess(new_client)
        self._server = Server(label, _ERRORS, _diagnose, [password])
        self._records = Recent[Stored](REMEMBERED_RECORDS)

    def _request(self, action: str, expected: tuple[str, ...] = (), **arguments: Any) -> _Reply:
        """Send a request, and repeat it after a pause while the server throttles it.

        botocore's own retries do not know R2's 429, and more of them would apply to a silent server too.
        """
        most, pauses = _WRITE_PAUSES if action in ("put_object", "delete_object") else _READ_PAUSES, 0
        with self._server.call():
            while True:
                try:
                    return _Reply(getattr(self._client.get(), action)(Bucket=self._name, **arguments), pauses > 0)
                except exceptions.ClientError as error:
                    if error_code(error) in expected:
                        return _Reply(None, bool(pauses or error.response["ResponseMetadata"].get("RetryAttempts")))
                    if pauses == most or not _is_throttling(error):
                        raise
                pauses += 1
                time.sleep(_PAUSE_SECONDS * _JITTER.uniform(1, 1 + pauses))

    def get(self, key: str) -> Stored | None:
        if (fields := self._request("get_object", _ABSENT, Key=key).fields) is None:
            return None
        metadata = {name.lower(): value for name, value in fields.get("Metadata", {}).items()}
        with self._server.call():
            return Stored(fields["Body"].read(), fields.get("ETag", ""), tuple(metadata.get(_WRITES, "").split()))

    def get_record(self, key: str) -> Stored | None:
        self._records.set(key, stored := self.get(key))
        return stored

    def last_seen(self, key: str) -> Stored | None:
        """Return a record as this process last read or wrote it. Its ETag lets the next write do without a read."""
        return self._records.get(key)

    def holds(self, key: str) -> bool:
        return self._request("head_object", _ABSENT, Key=key).fields is not None

    def pages(self, prefix: str) -> Iterator[dict[str, int]]:
        """Yield pages of the keys that start with `prefix`, with their objects' sizes."""
        more: dict[str, str] | None = {}
        while more is not None:
            fields = self._request("list_objects_v2", (), Prefix=prefix, **more).fields
            yield {item["Key"]: item["Size"] for item in fields.get("Contents", ())}
            more = {"ContinuationToken": fields["NextContinuationToken"]} if fields.get("IsTruncated") else None

    def put(self, key: str, body: bytes) -> None:
        self._request("put_object", Key=key, Body=body)

    def delete(self, key: str) -> None:
        self._request("delete_object", _ABSENT, Key=key)

    def put_if(self, key: str, old: Stored | None, body: bytes) -> bool:
        """Write an object if it is still `old`, or still absent.

        A request can be applied and yet answered with an error, so that its repeat fails the condition. The object then
        lists this write's id, even if others have changed it since. Equal bodies would not prove as much: two writers
        that add to a count write the same one. They decide only where the server keeps no metadata.
        """
        write_id = secrets.token_hex(8)
        writes = " ".join([write_id, *(old.writes if old else ())][:_WRITES_KEPT])
        condition = {"IfMatch": old.tag} if old else {"IfNoneMatch": "*"}
        reply = self._request(
            "put_object", _CONDITION_FAILED, Key=key, Body=body, Metadata={_WRITES: writes}, **condition
        )
        tag = reply.fields and reply.fields.get("ETag")
        self._records.set(key, Stored(body, tag, tuple(writes.split())) if tag else None)
        if reply.fields is None and reply.repeated and (now := self.get(key)):
            return write_id in now.writes if now.writes else now.body == body
        return reply.fields is not None

    def delete_if(self, key: str, old: Stored) -> bool:
        """Delete an object if it is still `old`. As in `put_if`, a repeat may fail because the first try succeeded."""
        reply = self._request("delete_object", _CONDITION_FAILED, Key=key, IfMatch=old.tag)
        return reply.fields is not None or (reply.repeated and self.get(key) is None)

    def close(self) -> None:
        if client := self._client.existing():
            client.close()
