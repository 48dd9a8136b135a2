"""`s3://BUCKET[/PREFIX][?endpoint=URL&region=NAME]`. Credentials are found as boto3 finds them."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import boto3
import botocore.config
from botocore import exceptions

from kvdelta.errors import UsageError
from kvdelta.store.backends.base import CONNECT_SECONDS, REPLY_SECONDS, Backend, Server

_ABSENT = ("NoSuchKey", "404")
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", *_ABSENT)
_READERS = 16


class S3Backend(Backend):
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._bucket, self._options = parts.netloc, dict(parse_qsl(parts.query))
        if not self._bucket or "@" in self._bucket or self._options.keys() - {"endpoint", "region"}:
            raise UsageError(
                "That is not an S3 URL. Write one like s3://bucket/prefix?endpoint=https://host&region=name."
            )
        root = parts.path.strip("/") or "kvdelta"
        self._records, self._blobs = f"{root}/records/", f"{root}/blobs/"
        errors = (exceptions.BotoCoreError, exceptions.ClientError, ValueError)
        self._server = Server(f"s3://{self._bucket}/{root}", errors, (exceptions.BotoCoreError,))

    @functools.cached_property
    def _client(self) -> Any:
        config = botocore.config.Config(
            connect_timeout=CONNECT_SECONDS,
            read_timeout=REPLY_SECONDS,
            retries={"total_max_attempts": 2, "mode": "standard"},
            max_pool_connections=2 * _READERS,
            request_checksum_calculation="when_required",  # Everything stored has checksums of its own.
            response_checksum_validation="when_required",
        )
        return boto3.Session().client(
            "s3", self._options.get("region"), endpoint_url=self._options.get("endpoint"), config=config
        )

    def _request(self, action: str, expected: tuple[str, ...] = (), **arguments: Any) -> Any:
        """The reply, or None if the request failed in one of the `expected` ways."""
        with self._server.call():
            try:
                return getattr(self._client, action)(Bucket=self._bucket, **arguments)
            except exceptions.ClientError as error:
                if error.response.get("Error", {}).get("Code") not in expected:
                    raise
                return None

    def _get(self, key: str) -> tuple[bytes | None, str]:
        reply = self._request("get_object", _ABSENT, Key=key)
        with self._server.call():
            return (reply["Body"].read(), reply["ETag"]) if reply else (None, "")

    def _pages(self, prefix: str) -> Iterator[list[str]]:
        more: dict[str, str] | None = {}
        while more is not None:
            reply = self._request("list_objects_v2", (), Prefix=prefix, **more)
            yield [item["Key"] for item in reply.get("Contents", ())]
            more = {"ContinuationToken": reply["NextContinuationToken"]} if reply["IsTruncated"] else None

    def read(self, name: str) -> bytes | None:
        return self._get(self._records + name)[0]

    def swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        key, condition = self._records + name, {"IfNoneMatch": "*"}
        if old is not None:
            current, tag = self._get(key)  # A tag cannot be worked out from the content in an encrypted bucket.
            if current != old:
                return False
            condition = {"IfMatch": tag}
        if new is None:
            return self._request("delete_object", _LOST_RACE, Key=key, **condition) is not None
        return self._request("put_object", _LOST_RACE, Key=key, Body=new, **condition) is not None

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        with ThreadPoolExecutor(_READERS) as pool:
            for keys in self._pages(self._records + prefix):
                pairs = zip(keys, pool.map(self._get, keys), strict=True)
                yield from ((key.removeprefix(self._records), value) for key, (value, _) in pairs if value)

    def fetch(self, name: str) -> bytes | None:
        return self._get(self._blobs + name)[0]

    def holds(self, name: str) -> bool:
        return self._request("head_object", _ABSENT, Key=self._blobs + name) is not None

    def upload(self, name: str, blob: bytes) -> None:
        self._request("put_object", Key=self._blobs + name, Body=blob)

    def delete(self, name: str) -> None:
        self._request("delete_object", _ABSENT, Key=self._blobs + name)

    def blobs(self, prefix: str) -> Iterator[str]:
        return (key.removeprefix(self._blobs) for keys in self._pages(self._blobs + prefix) for key in keys)
