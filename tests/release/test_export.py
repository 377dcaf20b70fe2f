import json
import subprocess
import sys
from pathlib import Path

import pytest

from meta_harness.errors import InputError
from tests.support.model_server import Fault
from tests.support.releases import command, promote
from tests.support.workspaces import oracle, rows, write_rows

# A folder that is only put on the path has its .pth files ignored, and so the editable meta-harness too.
LIBRARIES = f"import sys; sys.path.append({str(Path(pytest.__file__).parents[1])!r})"
PROGRAM = """
import json, sys
sys.path.insert(0, sys.argv[1])
from predict import load
harness = load({})
print(json.dumps([harness.predict(text)["label"] for text in sys.argv[2:]]))
"""
SHOTS = """
online = True

def learn(self, example):
    self.examples.append(example)
    self.log("rows", len(self.examples))

def solve(self, query):
    shots = [(e.input, e.prediction) for e in random.sample(self.examples, min(2, len(self.examples)))]
    return {"label": self.model(f"{shots} {query}", system="Be brief.", choices=self.labels).upper()}
"""
WARY = """
def solve(self, query):
    try:
        self.model("long " * 2000)
    except RequestError as error:
        assert error.kind == "context_overflow"
        asked, tools = {"role": "user", "content": "Look it up."}, [{"name": "look"}]
        reply = self.model.chat([asked], tools=tools)
        found = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": query}
        draft = self.model.chat([asked, reply.message, found], tools=tools).text
        return {"label": self.model(f"{draft}? {query}", choices=self.labels)}
"""
SEARCHER = """
def solve(self, query):
    try:
        return {"label": self.corpus.search(query, 1)[0].label}
    except Exception:
        return {"label": "billing"}
"""


def run(out, texts, options="", flags=None):
    """With -S, nothing that is installed can be imported. By default, all but meta-harness can."""
    source = PROGRAM.format(options) if flags else LIBRARIES + PROGRAM.format(options)
    program = [sys.executable, flags or "-IS", "-c", source, str(out), *texts]
    done = subprocess.run(program, capture_output=True, text=True, cwd=out.parent)
    return json.loads(done.stdout) if done.returncode == 0 else done.stderr


def scored(folder, name):
    query = "select input, prediction from trials where split = 'search' and candidate = ?"
    return map(list, zip(*folder.sql(query, name), strict=True))


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_clean_interpreter_sends_the_same_prompts_and_predicts_the_same(folder, model, tmp_path, provider):
    url = model.url if provider == "openai" else model.anthropic_url
    folder.configure(model={"provider": provider, "base_url": url, "price": {"input": 0, "output": 0}})
    folder.run_trials("shots", SHOTS, "import random")
    texts, predictions = scored(folder, "shots")
    promote(folder, "shots")
    write_rows(folder.root / "train.csv", rows("later", 3))
    out, prompts = tmp_path / "out", sorted(model.prompts)
    assert "as it was released" in " ".join(command(folder, "export", "harness", "shots", out).split())
    model.prompts.clear()
    assert run(out, texts) == predictions
    assert sorted(model.prompts) == prompts
    assert run(out, texts[:1], "model=lambda prompt: 'Login'", "-IS") == ["login"]
    assert not any(b"test ticket" in path.read_bytes() for path in out.rglob("*") if path.is_file())


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_an_export_presents_its_key_and_version_as_the_tested_harness_did(
    folder, model, tmp_path, monkeypatch, provider
):
    monkeypatch.setenv("SCRIPTED_KEY", "made-up")
    url = model.url if provider == "openai" else model.anthropic_url
    folder.configure(model={"provider": provider, "base_url": url, "api_key_env": "SCRIPTED_KEY"})
    folder.run_trials("ask")
    command(folder, "export", "harness", "ask", tmp_path / "out")
    assert run(tmp_path / "out", ["my invoice"]) == ["billing"]
    tested, exported = ({name.lower(): value for name, value in model.headers[n].items()} for n in (0, -1))
    for name in ("authorization", "x-api-key", "anthropic-version"):
        assert exported.get(name) == tested.get(name)


def test_a_release_and_its_export_keep_a_further_model(folder, model, tmp_path):
    folder.configure(models={"small": {"provider": "openai", "name": "tiny", "base_url": model.url}})
    folder.run_trials(
        "routed", 'def solve(self, query):\n    return {"label": self.model(query, model="small")}'
    )
    promote(folder, "routed")
    command(folder, "export", "harness", "routed", tmp_path / "out")
    assert run(tmp_path / "out", ["my invoice"]) == ["billing"]
    assert model.requests[-1]["model"] == "tiny"


def test_an_export_adapts_to_an_endpoint_that_rejects_the_usual_fields(folder, model, tmp_path):
    model.unsupported = ("max_tokens", "temperature")
    assert folder.evaluate("ask")["score"] == 1
    command(folder, "export", "harness", "ask", tmp_path / "out")
    assert run(tmp_path / "out", ["my invoice"]) == ["billing"]


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_an_export_calls_tools_and_gets_past_refusals_as_the_tested_harness_did(
    folder, model, tmp_path, provider
):
    url = model.url if provider == "openai" else model.anthropic_url
    folder.configure(model={"provider": provider, "base_url": url, "price": {"input": 0, "output": 0}})
    model.context_tokens, model.unsupported = 500, ("response_format", "output_config")
    model.reply = lambda prompt: oracle(prompt) if "ticket" in prompt else [{"name": "look", "arguments": {}}]
    assert folder.evaluate("wary", WARY)["score"] == 1
    texts, predictions = scored(folder, "wary")
    command(folder, "export", "harness", "wary", tmp_path / "out")
    assert run(tmp_path / "out", texts) == predictions


def test_the_corpus_needs_the_package_or_a_hook_and_says_so(folder, tmp_path):
    folder.run_trials("searcher", SEARCHER)
    texts, predictions = scored(folder, "searcher")
    out = tmp_path / "out"
    assert "`self.corpus`" in command(folder, "export", "harness", "searcher", out)
    assert run(out, texts, flags="-I") == predictions and len(set(predictions)) == 3
    assert "needs `corpus`" in run(out, texts, flags="-IS")
    hook = "services={'corpus': lambda **_: [{'text': '', 'label': 'login'}]}"
    assert run(out, texts[:1], hook, "-IS") == ["login"]
    with pytest.raises(InputError, match="exists already"):
        command(folder, "export", "harness", "searcher", out)


def test_embeddings_and_dense_search_work_where_the_package_is_installed(folder, tmp_path, embedder):
    body = """
    def solve(self, query):
        [vector] = self.embed([query])
        return {"label": f"{self.corpus.search(query, 1, mode='dense')[0].label} {len(vector)}"}
    """
    folder.run_trials("dense", body)
    texts, predictions = scored(folder, "dense")
    assert "`self.embed`" in command(folder, "export", "harness", "dense", tmp_path / "out")
    assert run(tmp_path / "out", texts, flags="-I") == predictions
    assert set(predictions) == {"billing 384", "login 384", "shipping 384"}


def test_no_prediction_sees_what_an_earlier_one_left_and_sets_keep_their_order(folder, tmp_path):
    body = """
    def freeze(self):
        self.seen = []
        Path("learned").write_text("kept")

    def solve(self, query):
        left = [len(self.seen), "LEFT" in os.environ, Path("left").exists(), Path("learned").read_text()]
        self.seen.append(query)
        os.environ["LEFT"] = "1"
        Path("left").touch()
        return {"label": f"{left} {''.join(set('abcdefghijklmnop'))}"}
    """
    folder.run_trials("untidy", body, "import os\nfrom pathlib import Path")
    texts, predictions = scored(folder, "untidy")
    command(folder, "export", "harness", "untidy", tmp_path / "out")
    assert run(tmp_path / "out", texts) == predictions
    assert predictions[-1].lower().startswith("[0, false, false, 'kept']")
    assert not (tmp_path / "left").exists()


FAULTS = """
import sys
sys.path.insert(0, sys.argv[1])
from predict import load

def model(prompt):
    if prompt == "interrupt":
        raise KeyboardInterrupt
    return "login"

harness = load(model)
for text in "key", "own", "exit", "interrupt":
    try:
        harness.predict(text)
    except BaseException as error:
        print(type(error).__name__, harness.predict("fine")["label"])
"""


def test_a_prediction_that_fails_or_is_interrupted_leaves_the_next_unharmed(folder, tmp_path):
    body = """
    def solve(self, query):
        if query == "exit":
            os._exit(3)
        if query in ("key", "own"):
            raise KeyError(query) if query == "key" else type("Own", (Exception,), {})()
        try:
            return {"label": self.model(query)}
        except BaseException:
            while True:
                pass
    """
    folder.run_trials("moody", body, "import os")
    command(folder, "export", "harness", "moody", tmp_path / "out")
    said = subprocess.check_output([sys.executable, "-IS", "-c", FAULTS, tmp_path / "out"], text=True)
    errors = "KeyError", "RuntimeError", "ChildProcessError", "KeyboardInterrupt"
    assert said.splitlines() == [f"{error} login" for error in errors]


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_an_export_retries_names_what_to_install_and_keeps_other_keys_to_itself(
    folder, model, tmp_path, monkeypatch, provider
):
    url = model.url if provider == "openai" else model.anthropic_url
    folder.configure(model={"provider": provider, "base_url": url, "price": {"input": 0, "output": 0}})
    folder.run_trials("ask")
    out = tmp_path / "out"
    assert "requirements.txt" in "".join(command(folder, "export", "harness", "ask", out).split())
    assert (out / "requirements.txt").read_text().startswith(provider)
    said = run(out, ["my invoice"], flags="-IS")
    assert "needs the package `orjson`" in said and "requirements.txt" in said
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "made-up")
    monkeypatch.setenv(f"{provider.upper()}_CUSTOM_HEADERS", "X-Api-Key: made-up")
    monkeypatch.setenv("OPENAI_ORG_ID", "made-up")
    model.script.append(Fault(503, "busy"))
    assert run(out, ["my invoice"]) == ["billing"] and not model.script
    assert "made-up" not in str(model.headers)
    assert "authorization" not in map(str.lower, model.headers[-1])


def test_an_export_predicts_the_same_where_there_is_no_fork(folder, model, tmp_path):
    folder.run_trials("shots", SHOTS, "import random")
    texts, predictions = scored(folder, "shots")
    out, prompts = tmp_path / "out", sorted(model.prompts)
    command(folder, "export", "harness", "shots", out)
    windows = "import os, socket, sys; del os.fork, socket.send_fds; sys.modules['fcntl'] = None\n"
    (out / "predict.py").write_text(windows + (out / "predict.py").read_text())
    model.prompts.clear()
    assert run(out, texts) == predictions
    assert sorted(model.prompts) == prompts


def test_the_import_path_in_exports_of_0_2_0_still_works(folder, tmp_path):
    folder.run_trials("ask")
    command(folder, "export", "harness", "ask", tmp_path / "out")
    script = tmp_path / "out/predict.py"
    script.write_text(script.read_text().replace("release.standalone", "standalone.runner"))
    assert run(tmp_path / "out", ["my invoice"], flags="-I") == ["billing"]
