"""Texts as unit vectors, from a local model, remembered in the user's cache folder."""

import hashlib
import sqlite3
import threading
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from meta_harness.errors import MetaHarnessError
from meta_harness.inputs.corpus.entries import MODEL_FILES, file_digests
from meta_harness.records import digest

Vectors = NDArray[np.float32]
MAX_TOKENS = 256
_MAX_CHARS = 32 * MAX_TOKENS


class Embedder:
    """Safe to use from several threads. Raises MetaHarnessError if the model or the cache cannot be had."""

    def __init__(self, root: Path, name: str) -> None:
        self._root, self._name = root, name
        self._lock = threading.Lock()

    @property
    def version(self) -> str:
        """A digest of all that decides a vector besides its text."""
        with self._lock:
            return self._version

    def embed(self, texts: Sequence[str]) -> Vectors:
        """One row for each of at least one text."""
        path = _cache_folder() / f"{self.version}.sqlite"
        try:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with self._lock, closing(sqlite3.connect(path, timeout=120)) as cache:
                return self._through(cache, [text[:_MAX_CHARS] for text in texts])
        except (OSError, sqlite3.Error) as error:
            raise MetaHarnessError(
                f"Cannot keep embeddings in {path}: {error}. Check its permissions and the free space, "
                "or delete it if it is damaged."
            ) from error

    def _through(self, cache: sqlite3.Connection, texts: list[str]) -> Vectors:
        cache.execute("create table if not exists vectors (key blob primary key, vector blob not null)")
        keys = list(map(_key, texts))
        vectors, new = {}, []
        for key, text in dict(zip(keys, texts, strict=True)).items():
            found = cache.execute("select vector from vectors where key = ?", (key,)).fetchall()
            vectors[key] = found[0][0] if found else self._compute(text).tobytes()
            if not found:
                new.append((key, vectors[key]))
        with cache:
            cache.executemany("insert or ignore into vectors values (?, ?)", new)
        return np.stack([np.frombuffer(vectors[key], np.float32) for key in keys])

    def _compute(self, text: str) -> Vectors:
        """One text at a time: in a batch, the last digits would depend on its neighbours."""
        tokenizer, session = self._model
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        try:
            states = session.run(None, {each.name: known[each.name] for each in session.get_inputs()})[0]
            mean = states.reshape(-1, states.shape[-1]).mean(axis=0)
        except Exception as error:  # ONNX Runtime's errors share no other base class.
            raise self._unusable(error) from error
        return np.asarray(mean / (np.linalg.norm(mean) or 1.0), np.float32)

    @cached_property
    def _version(self) -> str:
        return digest(file_digests(self._files), MAX_TOKENS)

    @cached_property
    def _files(self) -> list[Path]:
        folder = self._root / self._name
        if folder.is_dir():
            return [folder / file for file in MODEL_FILES]
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        try:
            # A copy that is here wins over a newer one, which would change the vectors under stored results.
            cached = {file: try_to_load_from_cache(self._name, file) for file in MODEL_FILES}
            return [
                Path(path if isinstance(path, str) else hf_hub_download(self._name, file, token=False))
                for file, path in cached.items()
            ]
        except Exception as error:  # The hub's client and its two transports share no base class of errors.
            raise MetaHarnessError(
                f"Cannot download the embedding model {self._name}: {error}\nCheck the network, or set "
                f"[corpus] embedding_model to a folder holding {' and '.join(MODEL_FILES)}."
            ) from error

    @cached_property
    def _model(self) -> tuple[Any, Any]:
        import onnxruntime
        from tokenizers import Tokenizer

        weights, vocabulary = self._files
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        try:
            tokenizer = Tokenizer.from_file(str(vocabulary))
            session = onnxruntime.InferenceSession(str(weights), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # `tokenizers` reports a damaged file as a bare Exception.
            raise self._unusable(error) from error
        tokenizer.no_padding()
        tokenizer.enable_truncation(MAX_TOKENS)
        return tokenizer, session

    def _unusable(self, error: Exception) -> MetaHarnessError:
        return MetaHarnessError(
            f"Cannot run the embedding model {self._name}: {error!r}. "
            "Fetch its files again, or set [corpus] embedding_model to another."
        )


def forget_vectors(texts: Iterable[str]) -> None:
    """Overwrites those of these texts in the user's cache, under any model."""
    keys = [(_key(text[:_MAX_CHARS]),) for text in texts]
    for path in _cache_folder().glob("*.sqlite") if keys else ():
        try:
            with closing(sqlite3.connect(path, timeout=120)) as cache, cache:
                cache.execute("pragma secure_delete = on")
                cache.executemany("delete from vectors where key = ?", keys)
        except sqlite3.Error as error:
            raise MetaHarnessError(f"Cannot change {path}: {error}. Delete it, and try again.") from error


def _cache_folder() -> Path:
    return user_cache_path("meta-harness") / "embeddings"


def _key(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
