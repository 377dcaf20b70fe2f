"""Stores that share a bucket in memory, with no model, sandbox or views."""

import hashlib
import threading
from collections import Counter

import pyarrow.parquet as pq

from meta_harness.core.observer import Observer
from meta_harness.store.layout import Layout
from meta_harness.store.remote.bucket import ABSENT, Stored
from meta_harness.store.remote.local import UserFiles
from meta_harness.store.remote.paths import Part
from meta_harness.store.remote.sync import open_sync
from meta_harness.store.tables import Store


class MemoryBucket:
    """`before` and `after` are called with each request's verb and key."""

    url = "s3://memory/test"

    def __init__(self):
        self.objects, self.requests = {}, Counter()
        self.before = self.after = lambda _verb, _key: None
        self._lock = threading.Lock()

    def get(self, key):
        self._begin("get", key)
        return self.objects.get(key)

    def put(self, key, data, *, over=None):
        self._begin("put", key)
        with self._lock:
            if over not in (None, self.objects[key].version if key in self.objects else ABSENT):
                return False
            self.objects[key] = Stored(data, hashlib.md5(data).hexdigest())
        self.after("put", key)
        return True

    def list(self, folder):
        self._begin("list", folder)
        return {key.partition("/")[2] for key in list(self.objects) if key.startswith(f"{folder}/")}

    def delete(self, key):
        self._begin("delete", key)
        self.objects.pop(key, None)

    def _begin(self, verb, key):
        self.requests[verb] += 1
        self.before(verb, key)


class Copy:
    def __init__(self, root, bucket):
        root.mkdir(exist_ok=True)
        self.root, self.bucket, self.layout = root, bucket, Layout(root)
        self.layout.ensure()
        self.store = Store(self.layout.store)
        self.store.create()

    def push(self, part=Part.ALL):
        with open_sync(self.layout, self.bucket, part, UserFiles(), Observer()) as sync:
            return sync.push()

    def pull(self, part=Part.ALL, **options):
        with open_sync(self.layout, self.bucket, part, UserFiles(), Observer(), **options) as sync:
            return sync.pull()

    def rows(self, table, *columns):
        files = (self.store.generations.current / table).glob("*.parquet")
        rows = (row for file in files for row in pq.ParquetFile(file).read(columns).to_pylist())
        return sorted(tuple(row[column] for column in columns) for row in rows)
