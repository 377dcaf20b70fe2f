"""Runs an exported harness: trains it, has it predict, and answers its requests.

Exports carry this module, so it imports nothing outside the standard library until a request needs it.
"""

import json
import os
import threading
import zlib
from base64 import b64encode
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from meta_harness.core import media
from meta_harness.core.chats import read_messages, transcript
from meta_harness.errors import InputError, MetaHarnessError, RequestError
from meta_harness.harness.base import Example
from meta_harness.harness.conversation import messages_of
from meta_harness.harness.labels import clean, normalize, read_label
from meta_harness.harness.model import RequestError as HarnessRequestError
from meta_harness.models.attachments import FileAccess, attachments_of
from meta_harness.models.base import ModelReply, ModelRequest, system_prompt
from meta_harness.models.providers import provider_spec
from meta_harness.models.request import read_request
from meta_harness.models.thinking import Calls, ThinkingPolicy, answer_of, split_thinking
from meta_harness.release.standalone_process import HarnessProcess, InProcess

if TYPE_CHECKING:
    from meta_harness.models.dialect import Draft

_RETRIEVAL = ("corpus", "documents", "embed")


class Standalone:
    """Makes one prediction at a time.

    Where meta-harness is installed, older exports use this class too, so it must read their `task.json`.
    """

    def __init__(
        self,
        folder: Path,
        model: Callable[[str], str] | None,
        services: Mapping[str, Callable[..., Any]],
        *,
        endpoint: Mapping[str, Any] | None = None,
        on_reply: Callable[[ModelRequest, ModelReply], None] | None = None,
    ) -> None:
        """`endpoint` replaces the `model` of `task.json`. `on_reply` is told of each call of the model."""
        self._folder, self._model, self._services = folder, model, services
        self._task = json.loads((folder / "task.json").read_bytes())
        self._task["model"], self._on_reply = endpoint or self._task["model"], on_reply
        self._spellings = {normalize(label): label for label in self._task["labels"]}
        self._shown = 0
        self._endpoints: dict[str | None, _Endpoint] = {}
        self._lock = threading.Lock()
        self._process = HarnessProcess() if hasattr(os, "fork") else InProcess()
        rows = [json.loads(line) for line in (folder / "train.jsonl").read_bytes().splitlines()]
        files = "" if (folder / "harness.py").exists() else str(folder.resolve() / "candidate")
        source = Path(files or folder, "harness.py").read_text("utf-8-sig")
        online = self._call("load", source, files, self._task) or self._task["online"]
        self._shown = 0 if online else len(rows)
        for row in rows:
            prediction = self._guess(row["input"]) if online else None
            self._shown += bool(online)
            self._call("learn", Example(row["input"], row["label"], tuple(row["labels"]), prediction))
        self._call("freeze")

    def predict(self, text: Any) -> dict[str, Any]:
        """The harness's result, with labels spelt as in the data. A list is a conversation's messages.

        An image or a PDF is given as its path, its bytes or a `data:` URL; several columns as a dict.
        """
        files: dict[str, bytes] = {}
        return self._predict(self._with_references(text, files), files)

    def solve(self, text: str) -> Any:
        """What the harness returns for exactly this text."""
        return self._call("solve", text, zlib.crc32(text.encode()))

    def close(self) -> None:
        """Ends the harness's process, and with it any prediction under way."""
        self._process.close()

    def _with_references(self, given: Any, files: dict[str, bytes]) -> str:
        """The text that a row of the data would have become. Adds its files to `files`."""
        columns, file_columns = self._task.get("columns", ()), self._task.get("file_columns", ())
        messages, refer_url = read_messages(given), partial(media.bring_url, files=files)
        if messages and self._task.get("conversational"):
            return _dumped([each | {"content": refer_url(each["content"])} for each in given])
        if messages and not self._task.get("inputs_are_lists"):
            return clean(transcript(messages, refer_url))
        if not (file_columns or (isinstance(given, dict) and len(columns) > 1)):
            return clean(given) if isinstance(given, str) else _dumped(given)
        if not isinstance(given, dict) and len(columns) == 1:
            given = {columns[0]: given}
        if not (isinstance(given, dict) and given.keys() <= set(columns)):
            raise InputError(f"Give a dict with the keys {', '.join(columns)}.")

        def refer(file: Any) -> str:
            if isinstance(file, list):
                return _dumped(list(map(refer, file)))
            where = "The file" if isinstance(file, bytes) else str(file)[:200]
            data = file if isinstance(file, bytes) else media.from_data_url(str(file), where)
            return media.bring(media.read_file(Path(file), where) if data is None else data, where, files)

        cells = {
            name: refer(cell)
            if name in file_columns
            else clean(cell)
            if isinstance(cell, str)
            else _dumped(cell)
            for name in columns
            if (cell := given.get(name)) not in (None, "", [])
        }
        return "\n".join(f"{name}: {cell}" if len(columns) > 1 else cell for name, cell in cells.items())

    def _predict(self, text: str, files: dict[str, bytes]) -> dict[str, Any]:
        if self._task.get("conversational"):
            text = _dumped(messages_of(text))
        output = self._call("solve", text, zlib.crc32(text.encode()), files=files)
        if not self._task["has_labels"]:
            return output if isinstance(output, dict) else {"answer": output}
        given = output["label"]
        labels = [given] if isinstance(given, str) else given
        spelt = sorted(
            {self._spellings.get(read_label(label, self._spellings), label.strip()) for label in labels}
        )
        return {**output, "label": spelt[0] if isinstance(given, str) else spelt}

    def _call(self, job: str, *arguments: Any, files: dict[str, bytes] | None = None) -> Any:
        train = self._folder / "files"
        with self._lock:
            self._files = FileAccess(
                lambda name: (train / name).exists(), lambda name: (train / name).read_bytes()
            )
            self._files.add(files or {})
            return self._process.call(self._answer, job, *arguments)

    def _answer(self, service: str, /, **arguments: Any) -> Any:
        try:
            if service in self._services:
                return self._services[service](**arguments)
            if service == "file":
                return self._files.answer(arguments)
            if service == "model":
                return self._complete(arguments)
            if service == "documents" and (listed := self._folder / "documents.json").exists():
                return {"documents": json.loads(listed.read_bytes()), "more": False}
            if service in _RETRIEVAL and self._retrieval:
                return self._retrieval.answer(service, arguments, self._shown)
            other = "Install meta-harness, or pass" if service in _RETRIEVAL else "Pass"
            raise MetaHarnessError(
                f"This harness needs `{service}`, which is not exported. "
                f"{other} `load(services={{{service!r}: your_function}})`."
            )
        except RequestError as error:
            raise HarnessRequestError(str(error), error.kind) from None

    def _guess(self, text: str) -> str | None:
        """What an online harness is told that it predicted."""
        try:
            output = self._predict(text, {})
        except MetaHarnessError:
            raise
        except Exception:
            return None
        answer = output["label"] if self._task["has_labels"] else output.get("answer", output)
        if self._task["has_labels"] and isinstance(answer, list):
            return "; ".join(answer)
        return answer if isinstance(answer, str) else _dumped(answer)

    def _complete(self, arguments: dict[str, Any]) -> dict[str, Any]:
        name = arguments.get("model")
        model = self._task["model"] if name is None else self._task.get("models", {}).get(name)
        if model is None:
            raise MetaHarnessError(f"The harness asks for the model {name!r}, which task.json does not have.")
        request = read_request(arguments, model["max_tokens"])
        request = self._files.attach(request)
        if not self._model:
            if name not in self._endpoints:
                self._endpoints[name] = _open_endpoint(self._folder, model)
            reply = self._endpoints[name].complete(request)
        elif attachments_of(request):
            raise MetaHarnessError(
                "This harness shows the model images or PDFs. Call the endpoint, or pass "
                "`load(services={'model': …})`."
            )
        elif request.tools:
            raise MetaHarnessError(
                "This harness has the model call tools. Pass `load(services={'model': …})`."
            )
        else:
            system = system_prompt(request) if request.schema else request.system
            texts = [system, *(message["content"] for message in request.messages)]
            reply = ModelReply(
                self._model("\n\n".join(filter(None, texts))), 0, 0, ignored=tuple(request.options)
            )
            reply = answer_of(split_thinking(reply, request), request)
        if self._on_reply:
            self._on_reply(request, reply)
        return {
            "text": reply.text,
            "stop_reason": reply.stop_reason,
            "tool_calls": list(reply.tool_calls),
            "opaque": reply.opaque,
            "confidence": reply.confidence,
            "ignored": list(reply.ignored),
        }

    @cached_property
    def _retrieval(self) -> "_Retrieval | None":
        try:
            return _Retrieval(self._folder, self._task)
        except ImportError:
            return None


def check_model(folder: Path, model: dict[str, Any]) -> None:
    """Raises MetaHarnessError if a package or the key that calling it takes is missing."""
    _open_endpoint(folder, model, "")


def _open_endpoint(
    folder: Path, model: dict[str, Any], other_way: str = ", or pass `load(model=…)`"
) -> "_Endpoint":
    try:
        return _Endpoint(model)
    except ModuleNotFoundError as error:
        raise MetaHarnessError(
            f"Calling the model needs the package `{error.name}`. "
            f"Run `pip install -r {folder / 'requirements.txt'}`{other_way}."
        ) from None


class _Sent(NamedTuple):
    reply: ModelReply


class _Endpoint:
    """The model of `task.json`. Requests and replies are handled as in the sandbox; the SDK does the HTTP."""

    def __init__(self, model: dict[str, Any]) -> None:
        if model["provider"] == "local":
            raise MetaHarnessError("The local model is not exported. Pass your own as `load(model=…)`.")
        from meta_harness.models.dialect import Translator
        from meta_harness.models.endpoint import base_url_of, open_access

        spec = provider_spec(model["provider"])
        self._sdk = sdk = import_module(spec.sdk)
        self._translator, self._thinking = Translator(model), ThinkingPolicy(model)
        self._access = open_access(model)
        self._headers = {"authorization": sdk.omit}
        direct = dict.fromkeys(("http://", "https://", "all://"))
        self._client = sdk.Client(
            # Given no key, an SDK would take one from the environment, whichever endpoint that is meant for.
            api_key="unused",
            base_url=base_url_of(model),
            timeout=model["timeout_s"],
            http_client=sdk.DefaultHttpxClient(
                mounts={} if self._access.proxy else direct, follow_redirects=False
            ),
        )
        # No argument keeps out the headers that the environment sets, and those may hold another key.
        self._client._custom_headers = {}
        if model["base_url"]:
            self._headers |= dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), sdk.omit)

    def complete(self, request: ModelRequest) -> ModelReply:
        """Raises RequestError for a prompt past the window, and MetaHarnessError for any other failure."""
        from meta_harness.models.faults import RejectedError, TransientError

        try:
            # `_post` blocks and never suspends, so this needs no event loop, and works inside the caller's.
            self._thinking.complete(request, Calls(self._send, self._send, lambda *_: None)).send(None)
        except StopIteration as done:
            reply: ModelReply = done.value[1]
        except RejectedError as error:
            raise MetaHarnessError(f"{self._translator.url} rejected the request: {error}") from None
        except (TransientError, self._sdk.APIError) as error:
            reason = self._access.redact(str(error.__cause__ or error))
            raise MetaHarnessError(f"{self._translator.url} gave no usable reply: {reason}") from None
        return reply

    async def _send(self, request: ModelRequest) -> _Sent:
        return _Sent(await self._translator.send(request, self._post))

    async def _post(self, draft: "Draft") -> dict[str, Any]:
        import httpx2
        import orjson

        from meta_harness.models.endpoint import Post
        from meta_harness.models.faults import read_response

        access = self._access
        url, body, headers = access.address(Post(draft.dialect.url, draft.body, {}))
        data = orjson.dumps(body)
        headers |= access.authorize(url, data)
        try:
            response = self._client.post(
                url,
                cast_to=httpx2.Response,
                content=data,
                options={"headers": self._headers | headers},
            )
        except self._sdk.APIStatusError as error:
            response = error.response
        status, limit = response.status_code, draft.request.max_tokens
        return read_response(status, response.headers, response.content, limit, access.secrets, access.proxy)


class _Retrieval:
    """Corpus search and embeddings, with indexes built in the export's folder on first use.

    Raises ImportError unless meta-harness is installed.
    """

    def __init__(self, folder: Path, task: dict[str, Any]) -> None:
        from meta_harness.inputs.corpus.embedding import Embedder
        from meta_harness.inputs.corpus.library import Library

        self._is_train = task["corpus_is_train"]
        self._embedder = Embedder(folder, task["embedding_model"])
        self._library = Library(folder / "corpus", _report_lost, self._embedder, lambda: None)

    def answer(self, service: str, arguments: dict[str, Any], shown: int) -> Any:
        """`shown` counts the train rows that the harness has been given."""
        from meta_harness.core.validation import parse_arguments
        from meta_harness.inputs.corpus.library import Embed, Listing, Search

        if service == "corpus":
            return self._library.search(parse_arguments(Search, arguments), shown if self._is_train else None)
        if service == "documents":
            return self._library.page(parse_arguments(Listing, arguments), shown if self._is_train else None)
        vectors = self._embedder.embed(parse_arguments(Embed, arguments).texts)
        return [b64encode(vector.tobytes()).decode() for vector in vectors]


def _report_lost(folder: Path) -> None:
    raise MetaHarnessError(f"{folder.parent} has lost its documents. Export the harness again.")


def _dumped(value: Any) -> str:
    """As a cell of the data spells it."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
