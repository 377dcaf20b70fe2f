"""Runs a user's app for one input: a function in this process, a new process, or a prompt."""

import fcntl
import json
import linecache
import os
import re
import shutil
import socket
import stat
import subprocess
import tempfile
import threading
from base64 import b64decode
from collections import deque
from collections.abc import Callable
from typing import IO, Any

from meta_harness.harness import entry, scratch, warming, wire
from meta_harness.harness.conversation import with_exchanges
from meta_harness.harness.model import Model, RequestError
from meta_harness.harness.tools import Tools
from meta_harness.harness.tracing import ReportedError

_FIELD = re.compile(r"\{\{\s*([^{}\n]+?)\s*\}\}|\{([^{}\n]+)\}")
_TOOL_TURNS = 8
_ENTRY_SOURCE = "".join(linecache.getlines(entry.__file__))


class App:
    """`settings` are those of `runtime.app`. `folder` holds the candidate's files, read-only."""

    def __init__(self, settings: dict[str, Any], folder: str, request: Callable[..., Any]) -> None:
        self._settings, self._folder, self._model = settings, folder, Model(request)
        self._tools = Tools(request, settings["tools"])
        self._request = request
        self._entry: entry.Entry | None = None

    def load(self, variables: dict[str, str]) -> str | None:
        """Imports the app. Returns why a trial cannot be forked from this process, if so."""
        os.environ.update(variables)
        before = _shared_descriptors()
        self._entry = entry.Entry(*self._entry_arguments(self._folder))
        if obstacle := _obstacle_to_forking(before):
            return obstacle
        url, key = f"http://127.0.0.1:{self._settings['port']}", self._settings["placeholder_key"]
        warming.warm(self._folder, url, key, lambda: not _obstacle_to_forking(before))
        return None

    def solve(self, given: Any, seed: int, anew: bool, variables: dict[str, str]) -> Any:
        os.environ.update(variables)
        if not self._settings["prompt"]:
            given = self._with_paths(given)
        if self._settings["prompt"]:
            result = self._ask(given)
        elif self._settings["command"]:
            result = self._run_command(given)
        elif anew or self._entry is None:
            result = self._run_entry(given, seed)
        else:
            _introduce(self._settings["port"], variables["OPENAI_API_KEY"])
            result = self._entry(given)
        return _shaped(result, self._settings["has_labels"])

    def _with_paths(self, given: Any) -> Any:
        """Writes each image and PDF into the trial's temporary folder, and gives its path."""

        def place(match: re.Match[str]) -> str:
            try:
                data = b64decode(self._request("file", reference=match[0]))
            except RequestError:
                return match[0]
            with open(path := os.path.join(tempfile.gettempdir(), match[1]), "wb") as file:
                file.write(data)
            return path

        if isinstance(given, dict):
            return {key: self._with_paths(value) for key, value in given.items()}
        if isinstance(given, list):
            return list(map(self._with_paths, given))
        return wire.FILE_REFERENCE.sub(place, given) if isinstance(given, str) else given

    def _ask(self, given: Any) -> Any:
        """Braces around anything but a column's name are left as they are, so a prompt can show JSON."""
        columns = self._settings["columns"]
        row = (
            given
            if isinstance(given, dict) and len(columns) != 1
            else dict.fromkeys(("input", *columns), given)
        )
        with open(f"{self._folder}/{self._settings['prompt']}", encoding="utf-8-sig") as file:
            template = file.read()
        if self._settings["conversational"]:
            text, exchange = self._tools.loop(self._model, with_exchanges(given), _TOOL_TURNS, template)
            return {"answer": text, "state": exchange}
        used = False

        def fill(match: re.Match[str]) -> str:
            nonlocal used
            if (name := match[1] or match[2]) not in row:
                return match[0]
            used = True
            return _text(row[name])

        prompt = _FIELD.sub(fill, template)
        if self._tools:
            messages = [{"role": "user", "content": prompt if used else _text(given)}]
            return self._tools.loop(self._model, messages, _TOOL_TURNS, None if used else prompt)[0]
        return self._model(prompt) if used else self._model(_text(given), system=prompt)

    def _run_command(self, given: Any) -> Any:
        os.environ["PYTHONPATH"] = os.pathsep.join(self._entry_arguments(self._copy_files())[1])
        with tempfile.TemporaryFile() as output:
            _run(self._settings["command"], {"input": given}, output)
            output.seek(max(0, output.seek(0, os.SEEK_END) - 2 * wire.MAX_RESULT_BYTES))
            printed, _, last = output.read().rstrip().rpartition(b"\n")
        if printed:
            os.write(1, printed[-wire.MAX_OUTPUT_BYTES // 2 :] + b"\n")
        try:
            return json.loads(last)
        except ValueError:
            problem = f"The last line of output must be JSON, and is {last.decode(errors='replace')[:200]!r}"
            problem += '. Print the result on one line, as in "billing" with its quotes, or {"answer": 4}.'
            raise ReportedError("invalid_output", problem) from None

    def _run_entry(self, given: Any, seed: int) -> Any:
        root = self._copy_files()
        with tempfile.NamedTemporaryFile(prefix=".outcome-") as file:
            job = {"entry": self._entry_arguments(root), "input": given, "seed": seed, "outcome": file.name}
            _run([*self._settings["python"], "-c", _ENTRY_SOURCE], job, None)
            outcome = json.load(file)
        if "result" in outcome:
            return outcome["result"]
        status = "oom" if outcome["error"].startswith("MemoryError") else "error"
        raise ReportedError(status, outcome["error"], outcome["site"] or None, outcome["stack"])

    def _entry_arguments(self, root: str) -> tuple[str, list[str], list[str], list[str]]:
        settings = self._settings
        roots = [os.path.normpath(f"{root}/{folder}") for folder in settings["roots"]]
        return settings["entry"], roots, settings["packages"], settings["hosts"]

    def _copy_files(self) -> str:
        """Replaces the links in the trial's folder with a copy of the app, which it may write to."""
        root = os.getcwd()
        for name in os.listdir():
            if os.path.islink(name):
                os.unlink(name)
        for folder, _, names in os.walk(self._folder):
            target = root + folder.removeprefix(self._folder)
            os.makedirs(target, exist_ok=True)
            for name in names:
                mode = os.stat(f"{folder}/{name}").st_mode | stat.S_IWUSR
                # Made with its mode, since the local sandbox answers `chmod` slowly.
                descriptor = os.open(f"{target}/{name}", os.O_WRONLY | os.O_CREAT, mode)
                with open(f"{folder}/{name}", "rb") as source, open(descriptor, "wb") as copy:
                    shutil.copyfileobj(source, copy)
        for name, path in self._settings["links"].items():
            if not os.path.lexists(name):
                os.symlink(path, name)
        return root


def _run(command: list[str], job: dict[str, Any], output: IO[bytes] | None) -> None:
    """Waits for the program alone, and not for what it leaves running."""
    last_lines: deque[bytes] = deque(maxlen=20)

    def pass_on(errors: IO[bytes]) -> None:
        while line := errors.readline(4096):
            last_lines.append(line)
            os.write(2, line)

    with tempfile.TemporaryFile() as given:
        given.write(json.dumps(job, ensure_ascii=False).encode() + b"\n")
        given.seek(0)
        program = subprocess.Popen(command, stdin=given, stdout=output, stderr=subprocess.PIPE)
    reader = threading.Thread(target=pass_on, args=[program.stderr], daemon=True)
    reader.start()
    code = program.wait()
    reader.join(0.2)
    if code == -9:
        raise MemoryError("the program was killed")
    if code:
        said = [line.decode(errors="replace").strip() for line in list(last_lines)]
        causes = [line for line in said if re.search(r"Error\b|Exception\b|ENOTFOUND|EAI_AGAIN", line)]
        cause = " ".join(causes[-2:] or said[-1:])
        raise ReportedError("error", f"The program ended with status {code}. {cause}".strip())


def _introduce(port: int, key: str) -> None:
    """Has each connection to the gateway begin with this trial's key.

    A client that was built on import holds the key of that moment, whichever trial uses it.
    """
    connect = socket.socket.connect

    def introduced(self: socket.socket, address: Any) -> None:
        if address != ("127.0.0.1", port):
            return connect(self, address)
        timeout = self.gettimeout()
        self.settimeout(None)
        connect(self, address)
        self.sendall(wire.CALLER_PREFIX + key.encode() + b"\n")
        return self.settimeout(timeout)

    socket.socket.connect = introduced  # type: ignore[method-assign, assignment]


def _obstacle_to_forking(descriptors_before: set[int]) -> str | None:
    # Without /proc's list of threads, its count of links still tells their number.
    if os.stat("/proc/self/task").st_nlink > 3:
        return "it starts threads on import"
    if _shared_descriptors() - descriptors_before:
        return "it opens connections or writes files on import"
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return None
    return "it starts processes on import"


def _shared_descriptors() -> set[int]:
    """Those whose state every fork would share. A file that is only read gets a position for each trial."""
    found = set()
    for descriptor, mode in scratch.open_descriptors().items():
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if not (stat.S_ISCHR(mode) or (stat.S_ISREG(mode) and is_read_only)):
            found.add(descriptor)
    return found


def _shaped(result: Any, has_labels: bool) -> Any:
    """As `solve` returns it. A bare value is the label or the answer."""
    if isinstance(result, dict):
        return result
    if not has_labels:
        return {"answer": result}
    return {"label": _text(result) if isinstance(result, int | float) else result}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
