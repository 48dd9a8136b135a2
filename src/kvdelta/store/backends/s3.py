"""`s3://BUCKET[/PREFIX][?endpoint=URL&region=NAME]`. Credentials are found as boto3 finds them."""

import functools
import io
import re
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import boto3
import botocore.config

from kvdelta.errors import StoreError, UsageError
from kvdelta.store.backends.remote import THREADS, RemoteBackend
from kvdelta.store.backends.s3_bucket import Bucket, Stored
from kvdelta.store.backends.s3_probe import Conditions, probe
from kvdelta.store.backends.server import CONNECT_SECONDS, REPLY_SECONDS, PerProcess, parse_options

_LARGE_BODY_BYTES = 8 << 20  # From here on, it pays to hear of a refusal before sending the body.

# Stands for a deleted record where the server has no conditional DELETE. No real record is empty.
_TOMBSTONE = b""


def _is_endpoint(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _parse(url: str) -> tuple[str, str, dict[str, str]]:
    """Return the bucket, the prefix and the options of an S3 URL."""
    try:
        parts = urlsplit(url)
        if not parts.netloc or "@" in parts.netloc:
            raise ValueError
    except ValueError:
        raise UsageError(
            "That is not an S3 URL. Write one like s3://bucket/prefix?endpoint=https://host&region=name."
        ) from None
    options = parse_options(parts.query, ("endpoint", "region"), "S3")
    if "endpoint" in options and not _is_endpoint(options["endpoint"]):
        raise UsageError("The S3 URL's option 'endpoint' is not a URL. Write one like endpoint=https://host:9000.")
    if "region" in options and not re.fullmatch(r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*", options["region"]):
        raise UsageError("The S3 URL's option 'region' is not a region's name. Write one like region=us-east-1.")
    return parts.netloc, parts.path.strip("/") or "kvdelta", options


def _new_client(endpoint: str | None, region: str | None) -> Any:
    config = botocore.config.Config(
        connect_timeout=CONNECT_SECONDS,
        read_timeout=REPLY_SECONDS,
        retries={"total_max_attempts": 2, "mode": "standard"},
        max_pool_connections=2 * THREADS + 8,
        request_checksum_calculation="when_required",  # Everything stored has checksums of its own.
        response_checksum_validation="when_required",
    )
    client = boto3.Session().client("s3", region, endpoint_url=endpoint, config=config)
    client.meta.events.register("before-sign.s3.PutObject", _send_body_at_once)
    return client


def _send_body_at_once(request: Any, **_: object) -> None:
    """Stop botocore from waiting for the server's "100 Continue", which doubles the round trips of a write."""
    if len(request.data.getbuffer() if isinstance(request.data, io.BytesIO) else request.data) < _LARGE_BODY_BYTES:
        del request.headers["Expect"]


def _record(stored: Stored | None) -> bytes | None:
    return None if stored is None or stored.body == _TOMBSTONE else stored.body


class S3Backend(RemoteBackend):
    def __init__(self, url: str) -> None:
        super().__init__()
        bucket, root, options = _parse(url)
        self._label = f"s3://{bucket}/{root}"
        self._records, self._blobs, self._probes = f"{root}/records/", f"{root}/blobs/", f"{root}/probes/"
        new_client = functools.partial(_new_client, options.get("endpoint"), options.get("region"))
        self._bucket = Bucket(bucket, self._label, new_client, urlsplit(options.get("endpoint", "")).password)
        self._conditions: Conditions | None = None
        self._probing = PerProcess(threading.Lock)

    @property
    def largest_blob(self) -> int:
        """The most bytes to give one `upload`. A PUT may hold 5 GB, but one that fails starts again from nothing."""
        return 256 * 2**20

    def _prepare_to_write(self) -> Conditions:
        """Probe the server the first time, and refuse one on which writers could overwrite each other."""
        with self._probing.get():
            if self._conditions is None:
                self._conditions = probe(self._bucket, self._probes)
        if self._conditions is Conditions.NONE:
            raise StoreError(
                f"The store {self._label} can be read but not written: its server does not honour If-Match and "
                "If-None-Match on PUT, so writers would overwrite each other. Use a server that does, or Redis."
            )
        return self._conditions

    def read(self, name: str) -> bytes | None:
        return self.saw(name, _record(self._bucket.get_record(self._records + name)))

    def swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        key, can_delete = self._records + name, self._prepare_to_write() is Conditions.PUT_AND_DELETE
        # Where tombstones are not the rule, a new record can be written without a look first.
        if can_delete and old is None and new is not None and self._bucket.put_if(key, None, new):
            return True
        known = self._bucket.last_seen(key)
        if known and new is not None and _record(known) == old and self._bucket.put_if(key, known, new):
            return True
        current = self._bucket.get_record(key)
        if _record(current) != old:
            return False
        if new is not None:
            return self._bucket.put_if(key, current, new)
        if current is None or old is None:
            return True
        return self._bucket.delete_if(key, current) if can_delete else self._bucket.put_if(key, current, _TOMBSTONE)

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        for sizes in self._bucket.pages(self._records + prefix):
            names = [key.removeprefix(self._records) for key, size in sizes.items() if size != len(_TOMBSTONE)]
            yield from ((name, record) for name, record in zip(names, self.read_many(names), strict=True) if record)

    def fetch(self, name: str) -> bytes | None:
        stored = self._bucket.get(self._blobs + name)
        return stored.body if stored else None

    def holds(self, name: str) -> bool:
        return self._bucket.holds(self._blobs + name)

    def upload(self, name: str, blob: bytes) -> None:
        self._prepare_to_write()  # A blob that no record can name would never be removed.
        self._bucket.put(self._blobs + name, blob)

    def delete(self, name: str) -> None:
        self._bucket.delete(self._blobs + name)

    def blobs(self, prefix: str) -> Iterator[str]:
        return (key.removeprefix(self._blobs) for keys in self._bucket.pages(self._blobs + prefix) for key in keys)

    def close(self) -> None:
        self._bucket.close()
