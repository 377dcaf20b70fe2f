"""What a remote holds: its head, and the index of files that the head names."""

import hashlib
import re
from typing import Annotated, NamedTuple

import orjson
import pyarrow as pa
from pydantic import BaseModel, Field, ValidationError

from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.records import folders_of
from meta_harness.store.layout import FORMAT_VERSION
from meta_harness.store.remote.bucket import ABSENT, Bucket
from meta_harness.store.remote.paths import FOLDERS, GONE, travels

FORMAT = 1
HEAD, OBJECTS = "head.json", "objects"
REMEMBERED_PUSHES = 200
_MOST_OBJECT_BYTES = 512_000_000
# An object's name is SERIAL[.TOKEN]-SIZE-SHA256. No head after SERIAL may begin to use it, so if the head
# has reached SERIAL and lacks it, no push under way needs it. A retry picks a later SERIAL, and a TOKEN.
_OBJECT = r"^(\d+)(?:\.[0-9a-f]+)?-(\d+)-([0-9a-f]{64})$"

ObjectName = Annotated[str, Field(pattern=_OBJECT)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class MovedError(Exception):
    """The remote or a local file changed under a transfer, which starts again."""


class Content(NamedTuple):
    sha256: Sha256
    executable: bool = False


class Piece(NamedTuple):
    object: ObjectName
    start: int
    size: int


class Entry(NamedTuple):
    content: Content
    pieces: list[Piece]


class Index(BaseModel):
    files: dict[str, Entry] = {}
    taken: dict[str, list[Annotated[str, Field(pattern=r"^[\w.+-]+$")]]] = {}
    """By table: the names of files that were merged away, which no copy may take again."""

    def contents(self) -> dict[str, Content]:
        return {path: entry.content for path, entry in self.files.items()}

    def objects(self) -> set[str]:
        return {piece.object for entry in self.files.values() for piece in entry.pieces}


class Head(BaseModel):
    format: int = FORMAT
    store_format: int = FORMAT_VERSION
    workspace: str
    serial: int
    pushes: list[str]
    """The ids of the last pushes, this one last."""
    index: ObjectName
    marks: dict[str, int]
    """The highest number given out in each sequence, such as that of the iterations."""

    def follows(self, serial: int, push: str) -> bool | None:
        """Whether that push led to this head. None if it is too long ago to tell."""
        age = self.serial - serial
        return None if age >= len(self.pushes) else age >= 0 and self.pushes[-1 - age] == push


def read_head(bucket: Bucket) -> tuple[Head | None, str]:
    """The head, and the version to replace it by."""
    if (stored := bucket.get(HEAD)) is None:
        return None, ABSENT
    try:
        fields = orjson.loads(stored.data)
        if fields["format"] > FORMAT or fields["store_format"] > FORMAT_VERSION:
            raise InputError(f"{bucket.url} was written by a newer release. Upgrade meta-harness to use it.")
        return Head.model_validate(fields), stored.version
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{bucket.url}/{HEAD} is damaged, or is not meta-harness's. Push to another prefix."
        ) from None


def read_index(bucket: Bucket, head: Head) -> Index:
    try:
        index = Index.model_validate_json(get_object(bucket, head.index))
    except ValidationError:
        raise damaged(bucket, head.index) from None
    # Entries in `gone/` and `folders/` never become files, so other paths may lie below them.
    folders = folders_of(path for path in index.files if not path.startswith((GONE, FOLDERS)))
    if unknown := [path for path in index.files if path in folders or not travels(path)]:
        raise InputError(
            f"{bucket.url} lists {unknown[0][:200]!a}, which is no part of a workspace, so nothing was "
            "taken from it. If a newer release wrote it, upgrade meta-harness."
        )
    return index


def object_name(serial: int | str, data: bytes) -> str:
    return f"{serial}-{len(data)}-{hashlib.sha256(data).hexdigest()}"


def serial_of(name: str) -> int | None:
    return int(match[1]) if (match := re.match(_OBJECT, name)) else None


def size_of(name: str) -> int:
    return int(name.split("-")[1])


def put_object(bucket: Bucket, name: str, data: bytes) -> int:
    """Returns the bytes sent."""
    packed = pa.compress(data, "zstd", asbytes=True)
    bucket.put(f"{OBJECTS}/{name}", packed)
    return len(packed)


def get_object(bucket: Bucket, name: str) -> bytes:
    """Raises MovedError if it is gone, as after a later push."""
    if size_of(name) > _MOST_OBJECT_BYTES:
        raise damaged(bucket, name)
    if (stored := bucket.get(f"{OBJECTS}/{name}")) is None:
        raise MovedError(name)
    try:
        data: bytes = pa.decompress(stored.data, size_of(name), "zstd", asbytes=True)
    except (OSError, pa.ArrowException):
        raise damaged(bucket, name) from None
    if not name.endswith(hashlib.sha256(data).hexdigest()):
        raise damaged(bucket, name)
    return data


def damaged(bucket: Bucket, name: str) -> MetaHarnessError:
    return MetaHarnessError(
        f"{bucket.url}/{OBJECTS}/{name} is missing or fails its checksum, and was not used. To mend the "
        f"remote, delete its {HEAD} and push from a workspace that is up to date."
    )
