"""The objects under one prefix of an S3 bucket."""

import base64
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from meta_harness.core.config.search import check_remote
from meta_harness.core.extras import needs_extra
from meta_harness.errors import InputError, MetaHarnessError

TRANSFERS = 8
"""Requests under way at once."""
ABSENT = ""
"""The version of an object that does not exist."""

_RACE_LOST = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_BAD_KEYS = re.compile("AccessDenied|AccessKey|Signature|Token|Forbidden|Unauthorized")


class RemoteUnavailableError(MetaHarnessError):
    """The remote did not answer, or failed. Trying again later may succeed."""


class RemoteDeniedError(InputError):
    """There are no credentials, or the remote refuses them."""


class Stored(NamedTuple):
    data: bytes
    version: str


class Bucket(Protocol):
    """Usable from any thread."""

    url: str

    def get(self, key: str) -> Stored | None: ...

    def put(self, key: str, data: bytes, *, over: str | None = None) -> bool:
        """With `over`, stores it only in the place of that version, and tells whether it did."""

    def list(self, folder: str) -> set[str]:
        """The names in it."""

    def delete(self, key: str) -> None: ...


class S3Bucket:
    """Credentials, region and endpoint are found as AWS's own tools find them."""

    def __init__(self, url: str) -> None:
        self.url = checked_address(url)
        self._bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        self._prefix = prefix and f"{prefix}/"
        with needs_extra("s3", "A remote"):
            from botocore.config import Config
            from botocore.session import Session

        session = Session()
        with self._explaining():
            attempts = session.get_config_variable("max_attempts") or 4
            config = Config(
                max_pool_connections=TRANSFERS + 1,
                connect_timeout=10,
                retries={"mode": "standard", "total_max_attempts": attempts},
                # Many compatible servers lack the newer checksums. Content-MD5 and SHA-256 stand in.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
            try:
                self._client = session.create_client("s3", config=config)
            except ValueError:
                raise InputError("The endpoint of S3 is no URL. Mend AWS_ENDPOINT_URL.") from None

    def get(self, key: str) -> Stored | None:
        with self._explaining():
            try:
                reply = self._client.get_object(**self._place(key))
            except self._client.exceptions.NoSuchKey:
                return None
            return Stored(reply["Body"].read(), reply["ETag"])

    def put(self, key: str, data: bytes, *, over: str | None = None) -> bool:
        condition = {} if over is None else {"IfNoneMatch": "*"} if over == ABSENT else {"IfMatch": over}
        checksum = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        with self._explaining():
            try:
                self._client.put_object(**self._place(key), Body=data, ContentMD5=checksum, **condition)
            except self._client.exceptions.ClientError as error:
                if condition and _code(error) in _RACE_LOST:
                    return False
                if condition and _code(error) == "NotImplemented":
                    raise no_conditional_writes(self.url) from None
                raise
        return True

    def list(self, folder: str) -> set[str]:
        prefix = f"{self._prefix}{folder}/"
        with self._explaining():
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            return {each["Key"].removeprefix(prefix) for page in pages for each in page.get("Contents", ())}

    def delete(self, key: str) -> None:
        with self._explaining():
            self._client.delete_object(**self._place(key))

    def _place(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        from botocore import exceptions as aws

        try:
            yield
        except aws.ClientError as error:
            code = _code(error)
            if code == "NoSuchBucket":
                raise InputError(
                    f"There is no bucket `{self._bucket}`. Create it, or check the name and AWS_ENDPOINT_URL."
                ) from None
            if _BAD_KEYS.search(code) or code in ("401", "403"):
                raise RemoteDeniedError(
                    f"{self.url} refuses these credentials ({code}). Check AWS_PROFILE or AWS_ACCESS_KEY_ID "
                    "and AWS_SECRET_ACCESS_KEY. `pull` must get and list objects, and `push` put and delete."
                ) from None
            raise RemoteUnavailableError(f"{self.url} failed: {error}. Nothing is lost: try again.") from None
        except (aws.ConnectionError, aws.HTTPClientError, aws.IncompleteReadError) as error:
            # The library's message quotes the endpoint, which may hold a password.
            cause = re.sub(r"//[^/\s]*@", "//", str(error))
            raise RemoteUnavailableError(
                f"Cannot reach {self.url}. {cause}. Check the network and AWS_ENDPOINT_URL, and try again."
            ) from None
        except aws.ParamValidationError as error:
            raise InputError(f"{self.url} is no valid address: {error}") from None
        except aws.BotoCoreError as error:
            raise RemoteDeniedError(
                f"No usable credentials for {self.url}: {error}. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or run `aws configure`."
            ) from None


def checked_address(url: str) -> str:
    try:
        return check_remote(url)
    except ValueError as error:
        raise InputError(f"That is no remote: {error}.") from None


def require_conditional_writes(bucket: Bucket) -> None:
    """Some servers take the conditions and ignore them, and there two writers would overwrite each other."""
    key, wrong = "probe", f'"{"0" * 32}"'
    bucket.put(key, b"probe", over=ABSENT)
    if bucket.put(key, b"probe", over=ABSENT) or bucket.put(key, b"probe", over=wrong):
        raise no_conditional_writes(bucket.url)


def no_conditional_writes(url: str) -> InputError:
    return InputError(
        f"The server of {url} has no conditional writes (If-Match and If-None-Match), so two writers could "
        "lose each other's work. Upgrade it, or use another."
    )


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))
