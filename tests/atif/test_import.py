"""Trajectories in: ATIF files, Harbor jobs, and what a proposer is shown of them."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from meta_harness import Workspace
from meta_harness.cli import cli
from meta_harness.errors import InputError
from meta_harness.inputs.atif.credentials import Credentials
from meta_harness.inputs.atif.read import MAX_FILE_BYTES
from meta_harness.inputs.traces.read import TraceReader
from meta_harness.proposer.folder import ProposerFolder
from meta_harness.proposer.folder.imported import SealedSamples
from meta_harness.records import Sample
from meta_harness.store.tables import Store
from meta_harness.traces.exports import export_traces
from meta_harness.traces.imports import import_traces
from tests.support.workspaces import rows, write_rows

AGENT = {"name": "helper", "version": "1"}
CALL = {"tool_call_id": "c", "function_name": "shell", "arguments": {"command": "ls é"}}


def atif(task="List the files", **fields):
    reply = {"source": "agent", "message": "", "tool_calls": [CALL], "metrics": {"prompt_tokens": 7}}
    reply["observation"] = {"results": [{"source_call_id": "c", "content": "a.txt"}]}
    steps = [{"step_id": 1, "source": "user", "message": task}, {"step_id": 2, **reply}]
    return {"schema_version": "ATIF-v1.2", "agent": AGENT, "steps": steps, **fields}


def save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(value if isinstance(value, str) else json.dumps(value))
    return path


def load(folder, *paths, **options):
    reader = TraceReader(paths, **options)
    return SimpleNamespace(**vars(import_traces(Workspace(folder.root), reader)), refused=reader.refused)


def test_content_is_stored_once_and_a_bad_file_stops_no_other(folder, tmp_path):
    picture = {"type": "image", "source": {"media_type": "image/png", "path": "a.png"}}
    inner = atif([{"type": "text", "text": "Cut \ud83d"}, picture], trajectory_id="inner")
    document = atif(subagent_trajectories=[inner], added_later=float("nan"))
    save(tmp_path / "in/a.json", document)
    (tmp_path / "in/again.JSON").write_text(json.dumps(document, indent=1, sort_keys=True), "utf-16")
    save(tmp_path / "in/bad.json", "{")
    done = CliRunner().invoke(cli, ["-C", str(folder.root), "import", str(tmp_path / "in")])
    assert "Imported 1 trajectory, 1 already there." in done.output and "--outcome" in done.output
    assert isinstance(done.exception, InputError) and "bad.json, line 1 is not JSON" in str(done.exception)
    assert folder.sql(
        "select outcome, input, steps, input_tokens, cost_usd, json_valid(detail) from imports"
    ) == [("unknown", "List the files", 4, 14, None, True)]
    assert load(folder, tmp_path / "in/a.json", outcome="failed").corrected == 1
    assert load(folder, tmp_path / "in/a.json").known == 1
    assert Workspace(folder.root).sql("imported_failures")["agent"].to_list() == ["helper"]
    steps = folder.sql("select part, message, tool_calls from imported_steps order by step")
    assert [step[:2] for step in steps[::2]] == [("", "List the files"), ("#inner", "Cut ?\n[image: a.png]")]
    assert json.loads(steps[1][2]) == [CALL]
    assert folder.sql("from stored_trials") == folder.sql("from candidates") == []


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("{}", "is not ATIF, a chat"),
        ([atif(steps=1)], "item 1 is not an ATIF 1.x trajectory"),
        ("[" * 100_000, "nested too deeply"),
        (atif(extra={"x": json.loads("[" * 250 + "]" * 250)}), "recursion limit"),
        (atif(schema_version="ATIF-v2.0"), "ATIF-v2.0"),
        (atif(steps=[]), "steps: List should have at least 1"),
        (atif(steps=atif()["steps"][1:]), "step 1 has step_id 2"),
        (atif(agent={"name": "x"}), "agent.version: Field required"),
        (atif(final_metrics={"total_prompt_tokens": 10**30}), "total_prompt_tokens"),
        (atif(final_metrics={"total_cost_usd": float("inf")}), "finite"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, words):
    reader = TraceReader([save(tmp_path / "bad.json", content)])
    assert not list(reader)
    [refusal] = reader.refused
    assert "bad.json" in refusal and words in refusal


def test_what_is_too_large_or_no_file_is_refused_unread(folder, tmp_path):
    os.truncate(save(tmp_path / "large.json", ""), MAX_FILE_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.json")
    large, pipe = load(folder, tmp_path / "large.json", tmp_path / "pipe.json").refused
    assert "256 MB" in large and "not a regular file" in pipe
    (tmp_path / "empty").mkdir()
    for name, words in (("absent", "There is no"), ("empty", "holds no")):
        with pytest.raises(InputError, match=words):
            load(folder, tmp_path / name)


def test_a_crash_between_steps_and_trajectory_shows_nothing_and_doubles_nothing(
    folder, tmp_path, monkeypatch
):
    path, append = save(tmp_path / "a.json", atif()), Store.append

    def dying(store, table, rows, **options):
        if table == "imports" and rows:
            raise SystemExit
        append(store, table, rows, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Store, "append", dying)
        load(folder, path)
    assert folder.sql("from imported_steps") == []
    with folder.open():
        assert load(folder, path).added == 1
    assert folder.sql("select count(*) from imported_steps") == [(2,)]


HARBOR_WRITES = """
import json, sys
from pathlib import Path
from harbor.models.trial.paths import TrialPaths
from harbor.models.trial.result import TrialResult
for name, fields in json.load(sys.stdin).items():
    paths = TrialPaths(Path(sys.argv[1], name + "__1"))
    paths.mkdir()
    paths.log_path.touch()
    task = {"path": name}
    result = TrialResult(task_name=name, trial_name=name, trial_uri="", task_id=task, task_checksum="",
        config={"task": task},
        agent_info={"name": "helper", "version": "1", "model_info": {"name": "m"}}, **fields)
    paths.result_path.write_text(result.model_dump_json(indent=4))
"""


def test_a_job_whose_results_harbor_wrote(folder, tmp_path, missing):
    python = os.environ.get("META_HARNESS_HARBOR_PYTHON") or missing("needs Harbor: source .ci/harbor")

    def ended(rewards, error=None):
        raised = {"exception_type": error, "exception_message": "oh", "exception_traceback": ""}
        raised["occurred_at"] = "2026-01-01T00:00:00Z"
        return {"verifier_result": {"rewards": rewards}, "exception_info": raised if error else None}

    job = tmp_path / "jobs/nightly"
    trials = {
        "good": {**ended({"reward": 1}), "agent_result": {"n_input_tokens": 99}},
        "late": ended({"tests": 0.5}, "AgentTimeoutError"),
        "outage": ended({"reward": 0}, "ApiRateLimitError"),
        "staged": {**ended({"a": 1, "b": 0}), "step_results": [{"step_name": "z"}, {"step_name": "a"}]},
    }
    subprocess.run([python, "-c", HARBOR_WRITES, job], input=json.dumps(trials), text=True, check=True)
    for name in ("result.json", "config.json", "job.log", "running__1/trial.log", "late__1/verifier/x.json"):
        save(job / name, {})
    for name in ("good__1/agent/trajectory", "good__1/agent/trajectory.cont-1"):
        save(job / f"{name}.json", atif(name))
    for step in "az":
        save(job / f"staged__1/steps/{step}/agent/trajectory.json", atif(step))
    [refusal] = load(folder, job.parent).refused
    assert "running__1 has no result.json" in refusal
    assert folder.sql(
        "select task, outcome, score, error, steps, input, input_tokens from imports order by 1"
    ) == [
        ("good", "passed", 1, None, 4, "good__1/agent/trajectory", 99),
        ("late", "failed", 0.5, "AgentTimeoutError: oh", 0, None, None),
        ("outage", "unknown", None, "ApiRateLimitError: oh", 0, None, None),
        ("staged", "failed", 0.5, None, 4, "z", 14),
    ]
    assert load(folder, job.rename(tmp_path / "renamed")).known == 4
    assert load(folder, tmp_path / "renamed", score="a").corrected == 1
    assert folder.sql("select outcome from imports where task = 'staged'") == [("passed",)]


def test_a_trial_with_no_trajectory_brings_its_logs_and_says_what_is_missing(folder, tmp_path):
    job = tmp_path / "job"
    for name in ("logged", "silent"):
        result = {"task_name": name, "agent_info": {"name": "a", "version": "1"}}
        save(job / name / "result.json", result | {"verifier_result": {"rewards": {"reward": 0}}})
        save(job / name / "trial.log", "")
    assert load(folder, job).added == 2
    chat = [{"role": "user", "content": "Fix it."}, {"role": "assistant", "content": "ls"}]
    files = {
        "agent/own.trajectory.json": {"messages": chat},
        "agent/command-0/stdout.txt": "BEGUN" + "x" * 10**6 + "ENDED",
        "agent/auth.json": "PRIVATE",
        "agent/screen.log": "\0",
        "verifier/test-stdout.txt": "THE ANSWER",
        "exception.txt": "Traceback",
    }
    for name, content in files.items():
        save(job / "logged" / name, content)
    (job / "logged/agent/link.txt").symlink_to(save(tmp_path / "private.txt", "PRIVATE"))
    (job / "silent/agent").symlink_to(tmp_path)
    said = " ".join(folder.invoke("import", job).stdout.split())
    assert "1 brought up to date" in said and "such as logged, there is no ATIF trajectory. The" in said
    assert "such as silent, there is no ATIF trajectory and no log" in said
    assert folder.sql("select part, source, message[-5:] from imported_steps order by step") == [
        ("agent/own.trajectory.json", "user", "x it."),
        ("agent/own.trajectory.json", "agent", "ls"),
        ("agent/command-0/stdout.txt", "system", "ENDED"),
        ("exception.txt", "system", "eback"),
    ]
    [(detail,)] = folder.sql("select detail from imports where task = 'logged'")
    own = json.loads(detail)["result.json"]
    assert own["files_left_out"] == ["agent/auth.json", "agent/screen.log"]
    assert own["verifier_output"] == "THE ANSWER"
    with folder.open() as run:
        assert "Imported" in ProposerFolder(run.results).summary
    shown = "".join(path.read_text() for path in folder.root.glob("view/imported/*"))
    assert "BEGUN" in shown and len(shown) < 200_000 and "THE ANSWER" not in shown


def test_real_trajectories(folder):
    data = os.environ.get("META_HARNESS_PUBLIC_DATA") or pytest.skip("needs the public data")
    assert load(folder, Path(data, "atif")).added == 2
    assert folder.sql("select steps, input_tokens from imports order by 1") == [(12, 485630), (40, 4013056)]


def test_our_export_comes_back_and_the_proposer_sees_only_what_is_open(folder, tmp_path):
    with folder.open() as run:
        for split in ("search", "test"):
            run.loop.wait(run.evaluator.evaluate(run.results.resolve("ask.py"), split))
    export_traces(Workspace(folder.root), tmp_path / "out", splits=["search", "test"])
    board = folder.sql("from leaderboard")
    save(tmp_path / "lost/open.json", atif("Where is my refund for order 5?"))
    save(tmp_path / "lost/quoting.json", atif(f"Route this:\n{rows('test', 1)[0][0].upper()}!"))
    assert load(folder, tmp_path / "out").added == 24
    load(folder, tmp_path / "lost", outcome="failed")
    same = "split, input, target, prediction, score, input_tokens, output_tokens, cost_usd"
    assert folder.sql(
        f"select task, agent, {same} from imports where task is not null order by 1"
    ) == folder.sql(f"select sample_id, candidate, {same} from trials order by 1")
    assert folder.sql(
        "select message from imported_steps where source = 'agent' and message <> '' order by 1"
    ) == (folder.sql("select output from steps where kind = 'model' order by 1"))
    assert folder.sql("from leaderboard") == board

    def shown():
        with folder.open() as run:
            summary = ProposerFolder(run.results).summary
        return summary, "".join(path.read_text() for path in folder.root.glob("view/imported/*"))

    summary, files = shown()
    heading, first = summary.split("## Imported")[1].splitlines()[:3:2]
    assert "1 of 13 failed" in heading and first.startswith('- failed: "Where is my refund')
    lines = (folder.root / "view" / first.split()[-1]).read_text().splitlines()
    assert json.loads(lines[2])["tool_calls"] == [CALL]
    assert "search ticket" in files and "test ticket" not in (summary + files).lower()
    write_rows(folder.root / "test.csv", [*rows("test", 12), ("where is my refund for order 5", "billing")])
    assert "refund" not in "".join(shown())
    folder.configure(proposer={"sees": "summaries"})
    summary, files = shown()
    assert "Imported" not in summary and not files


@pytest.mark.parametrize(
    ("row", "step", "touched"),
    [
        ({}, {"message": "Say hi to the card team"}, False),
        ({"task": "open-task", "split": "search"}, {"message": "an input that is open"}, False),
        ({}, {"message": "Pick a label.\nText: Hi!"}, True),
        ({"split": "ood:far"}, {}, True),
        ({"task": "suite/Fix.Git"}, {}, True),
        ({"error": "KeyError: 'my cardé is   lost 𝒜'"}, {}, True),
        ({}, {"observation": json.dumps(json.dumps("my cardé\nis lost 𝒜"))}, True),
        ({}, {"observation": json.dumps("my cardé\fis lost 𝒜")}, True),
    ],
)
def test_what_counts_as_touching_a_sealed_split(row, step, touched):
    held = [("fix_git-0123456789ab", "test", "My cardé is lost 𝒜"), ("b", "test", "hi")]
    held.append(("open-task-0123456789ab", "search", "an input that is open"))
    sealed = SealedSamples(Sample(key, "main", split, text, "", ()) for key, split, text in held)
    trajectory = {"task": None, "split": None, **row}, [{"source": "user", "message": "", **step}]
    assert sealed.touched([trajectory]) == [touched]


def test_a_part_of_a_sealed_input_counts_unless_open_inputs_have_it_too():
    shared, own = (" ".join(f"{word}{n}" for n in range(60)) for word in ("rule", "fact"))
    held = [("a", "test", f"{shared} {own}"), ("b", "search", f"{shared} and an open question")]
    sealed = SealedSamples(Sample(key, "main", split, text, "", ()) for key, split, text in held)
    quotations = [own[start : start + 125] for start in range(0, 250, 7)]
    trajectories = [
        ({"task": None, "split": None}, [{"source": "agent", "message": text}])
        for text in (shared, *quotations)
    ]
    assert sealed.touched(trajectories) == [False] + [True] * len(quotations)


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ("the key is {}.", "sk-" + "made-up" * 4),
        ("id {} here", "AKIA" + "X" * 16),
        ("{}\nnext", "-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----"),
        ("curl -H 'Authorization: Bearer {}' x", "made.up.value"),
        ("postgres://ann:{}@db/shop", "pw"),
        ("export DB_PASSWORD={}\nls", "made-up-1"),
        ('{{"api_key": "{}"}}', "made-up-value"),
        ("it printed {}", "from this machine"),
    ],
)
def test_a_credential_is_masked(form, secret):
    mask = Credentials({"SHOP_KEY": "from this machine"}).mask
    assert mask([{"text": form.format(secret)}]) == [{"text": form.format("[redacted]")}]


def test_what_only_resembles_a_credential_stays():
    plain = [
        "token = next_token",
        "max_tokens=10000000",
        "http://db:5432/a@b",
        "task-" + "a" * 30,
        "/home/ann",
    ]
    value = {"input_tokens": 12345678, "sort_key": "created_at", "texts": plain}
    assert Credentials({"HOME": "/home/ann"}).mask(value) == value


def test_the_proposer_is_shown_no_credential(folder, tmp_path):
    call = {"tool_call_id": "1", "function_name": "login", "arguments": {"password": "made-up-word"}}
    steps = [
        {"step_id": 1, "source": "user", "message": "Log in with API_TOKEN=made-up-123"},
        {"step_id": 2, "source": "agent", "message": "", "tool_calls": [call]},
    ]
    document = {"schema_version": "ATIF-v1.6", "agent": {"name": "a", "version": "1"}, "steps": steps}
    (tmp_path / "one.json").write_text(json.dumps(document))
    assert load(folder, tmp_path / "one.json", outcome="failed").added == 1
    with folder.open() as run:
        summary = ProposerFolder(run.results).summary
    shown = summary + "".join(path.read_text() for path in folder.root.glob("view/imported/*"))
    assert "Log in with" in summary and "login" in shown and "made-up" not in shown
