import json
import re
import shutil
import subprocess

import pytest

from meta_harness import Workspace
from meta_harness.core.observer import Observer
from meta_harness.core.resources import resource
from meta_harness.domains.terminal.environment import BuildError, EngineLostError
from meta_harness.domains.terminal.environment.engine import TaskEngine
from meta_harness.domains.terminal.environment.environment import Environment
from meta_harness.domains.terminal.grading import check_tasks
from meta_harness.errors import InputError, SandboxError
from meta_harness.proposer.iteration import open_context
from tests.support.task_folders import BUNDLED
from tests.support.terminal import CHECK, bash
from tests.support.workspaces import harness


@pytest.mark.parametrize(("options", "reward"), [((), 1), (("--nothing",), 0)])
def test_the_oracle_passes_every_bundled_task_and_doing_nothing_none(yard, options, reward):
    bundled = resource("data", "examples", "terminal")
    yard.configure(task={split: str(bundled / split) for split in ("search", "test")})
    rewards = {row["task"]: row["reward"] for row in yard.json("oracle", *options)}
    assert len(BUNDLED) >= 12 and rewards == {folder.name: reward for folder in BUNDLED}


def test_the_oracle_names_unsound_tasks(yard):
    yard.task("good", files={"solution/solve.sh": "touch done"})
    yard.task("bad", files={"solution/solve.sh": "echo oh no; exit 3"})
    yard.task("free", files={"tests/test.sh": "touch done\n" + CHECK})
    done = yard.invoke("oracle", status=1)
    assert "2 of 3 tasks are unsound: bad, free" in done.stderr and "oh no" in done.stderr
    assert "does nothing passes" in yard.invoke("oracle", "free", "--nothing", status=1).stdout


def test_the_oracle_blames_no_task_for_a_lost_engine(yard, monkeypatch):
    async def lost(self):
        raise EngineLostError("The Docker engine stopped answering")

    monkeypatch.setattr(Environment, "start", lost)
    yard.task("good", files={"solution/solve.sh": "touch done"})
    with pytest.raises(SandboxError, match=r"good could not be checked.*stopped answering"):
        check_tasks(yard.root, Workspace(yard.root).config, (), Observer(), nothing=False)


def test_a_search_completes_and_the_bootstrap_shows_the_true_machine(yard, model, in_process):
    def reply(prompt):
        if "[exit code" in prompt:
            return "Done."
        return bash("touch done" if "Say when you are sure" in prompt or "easy" in prompt else "ls")

    model.reply = reply
    files = "WORKDIR /app\nRUN touch $(seq -f f%02g 25)"
    yard.task("easy", "An easy job.", "memory_mb = 256\n", dockerfile=files)
    yard.task("hard", "A hard job.")
    source = (
        "from meta_harness.harness.shell_agent import ShellAgent\n\n"
        "class Harness(ShellAgent):\n    system = ShellAgent.system + ' Say when you are sure.'\n"
    )
    script = 'mkdir proposals/sure; cd proposals/sure; cat <<E >harness.py\n$0\nE\necho "$1" >proposal.json'
    details = json.dumps({"parent": "tool_loop", "hypothesis": "It stops too soon."})
    del yard.settings["search"]["seeds"]
    yard.configure(proposer={"kind": "command", "command": ["sh", "-c", script, source, details]})
    yard.invoke("search", "--iterations", 1)
    scores = dict(yard.sql("select candidate, score from leaderboard"))
    assert scores == {"tool_loop": 0.5, "env_bootstrap": 0.5, "sure": 1}
    prompt = next(prompt for prompt in model.prompts if "easy" in prompt and "snapshot" in prompt)
    listing = "".join(f"  f{n:02}\n" for n in range(1, 21))
    assert (
        f"Working folder: /app\nEntries (25 in all, at most 20 shown):\n{listing}Languages: python3" in prompt
    )
    assert "Package managers: apt-get" in prompt and "Memory: 256 MB" in prompt
    query = ["docker", "run", "--rm", "--network=none", yard.image, "dpkg-query", "-Wf", "${Package}\n"]
    installed = set(subprocess.check_output(query, text=True).split())
    count, names = re.search(r"System packages \((\d+) in all.*?\): (.*)", prompt).groups()
    assert int(count) == len(installed) and len(names.split()) == 50 and set(names.split()) <= installed


def test_failure_groups_reach_the_proposer_and_the_tests_do_not(yard, model):
    scripts = {
        "missing": ["frobnicate now", "touch other"],
        "stuck": ["mkdir /proc/x"] * 3,
        "browsing": [
            "ls -la",
            "cat /etc/passwd | head -3",
            "pwd",
            "grep -r 'a>b' /app 2>/dev/null",
            "id",
            "touch x",
        ],
        "idle": [],
        "flooded": ["touch x; seq 3000"],
        "passes": ["frobnicate; touch done"],
    }
    body = """
    def solve(self, query):
        messages = [{"role": "user", "content": query}]
        while command := self.model.chat(messages).text:
            seen = "seen " + self.shell(command).stdout
            messages += [{"role": "assistant", "content": command}, {"role": "user", "content": seen}]
    """
    model.reply = lambda prompt: [*scripts[prompt.split()[0]], ""][prompt.count("seen ")]
    model.context_tokens = 1000
    test = "echo THE-ANSWER | tee /logs/verifier/details\n" + CHECK
    for name in scripts:
        yard.task(name, name, files={"tests/test.sh": test})
    yard.evaluate("agent", body)
    groups = {
        (cause, signature): sorted(sample.split("-")[0] for sample in samples)
        for cause, signature, samples in yard.sql("select cause, signature, sample_ids from failure_groups")
        if cause not in ("crash", "wrong_answer")
    }
    assert groups == {
        ("failed_phase", "verify: tests failed"): ["browsing", "idle", "missing", "stuck"],
        ("failed_phase", "agent_run: error"): ["flooded"],
        ("command_not_found", "frobnicate"): ["missing"],
        ("repeated_command", "mkdir"): ["stuck"],
        ("long_exploration", "5 or more turns before the first change"): ["browsing"],
        ("premature_finish", "having changed nothing"): ["idle"],
        ("premature_finish", "after a failing command"): ["stuck"],
        ("context_overflow", ""): ["flooded"],
    }
    view = yard.root / "view"
    with yard.open() as run:
        summary = run.analyze().summary
        context = open_context(run.evaluator)
        (view / "proposals/draft").mkdir()
        (view / "proposals/draft/harness.py").write_text(harness(body))
        tried = run.loop.wait(context.try_draft("draft", [run.results.task.samples("search")[2].sample_id]))
        shown = str(context.sql("from steps")) + str(context.sql("select feedback from trials"))
    assert all(cause in summary for cause, _ in groups), summary
    assert "THE-ANSWER" in str(yard.sql("select output from phases"))
    traces = "".join(path.read_text() for path in view.glob("candidates/agent/trajectory/*"))
    assert "verify" in tried and "THE-ANSWER" not in tried + shown + traces
    # Once as the command's output, and once in the next call; not again in each later one.
    assert traces.count("root:x:0:0") == 2
    assert "self.interact" in (view / "INSTRUCTIONS.md").read_text()


def test_an_edit_to_any_file_of_a_task_makes_its_scores_stale(yard, tmp_path):
    yard.task("kept")
    linked = tmp_path / "linked"
    shutil.move(yard.task("linked", files={"tests/deep/data": "a"}), linked)
    (yard.root / "search/linked").symlink_to(linked)
    yard.evaluate("obey")
    assert set(yard.trials()) == {"kept", "linked"}
    (linked / "tests/deep/data").write_text("b")
    assert set(yard.trials()) == {"kept"} and yard.sql("from leaderboard") == []
    with yard.open() as run:
        assert linked in run.evaluator.runner.runtime.hidden


def test_a_task_of_the_search_stays_out_of_the_test(yard):
    shutil.copytree(yard.task("seen", "One."), yard.root / "test/renamed")
    yard.task("seen", "One.", "cpus = 1\n", split="test")
    yard.task("fresh", "Two.", split="test")
    yard.configure(task={"test": "test"})
    assert yard.sql("select input from samples where split = 'test'") == [("Two.",)]
    shutil.rmtree(yard.root / "test/fresh")
    with pytest.raises(InputError, match="Every task"):
        yard.sql("from samples")


def test_a_task_that_cannot_run_is_skipped_with_its_reason_and_the_others_are_scored(
    yard, model, monkeypatch
):
    yard.task("gpu", toml="gpus = 1\n")
    yard.task("large", toml="cpus = 9999\n", files={"solution/solve.sh": "touch done"})
    yard.task("nosy", toml='env = { A = "${TASK_NAME}" }\n')
    yard.task("slip", toml='[agent]\nnetwork = "no-network"\n')
    with pytest.raises(
        InputError, match=r"no task in.*\n.*gpu: .*GPU.*\n.*large: .*waive.*\n.*nosy: .*\n.*slip"
    ):
        yard.evaluate("x", "def freeze(self):\n    self.model('paid')")
    assert model.requests == [] and yard.sql("from phases") == []

    solution = {"solution/solve.sh": '[ "$DEBIAN_FRONTEND" = noninteractive ] && touch done'}
    yard.task("fine", toml='image = "harmless"\n', files=solution)
    assert yard.evaluate("obey")["score"] == 1 and set(yard.trials()) == {"fine"}
    skipped = dict(yard.sql("select task, reason from skipped_tasks"))
    assert set(skipped) == {"gpu", "large", "nosy", "slip"} and "network_mode" in skipped["slip"]
    assert yard.sql("select count(*) from samples") == [(1,)]
    done = yard.invoke("oracle", "fine", "gpu")
    assert re.search(r"fine +1 *\n *gpu .*skipped: it needs 1 GPU", done.stdout)
    assert "environment.image (did you mean 'docker_image'?)" in " ".join(done.stderr.split())

    yard.configure(terminal={"waive": ["cpus"], "host_variables": ["TASK_NAME"]})
    with pytest.raises(InputError, match="TASK_NAME, which is not set"):
        yard.evaluate("obey")
    monkeypatch.setenv("TASK_NAME", "exported")
    with yard.open() as run:
        assert len(run.results.task.samples("search")) == 3
    yard.configure(proposer={"kind": "rules"})
    with yard.open() as run, pytest.raises(InputError, match="no rules for the terminal domain"):
        run.plan(1).check()


def test_a_task_with_no_image_is_skipped_until_it_has_one(yard, monkeypatch):
    faults = {"flaky": ["connection reset"], **{f"gone{n}": ["no such host"] * 2 for n in range(4)}}
    build = TaskEngine.build

    async def through_a_registry(self, folder, **options):
        if folder.parent.name in ("broken", "slow"):
            return await build(self, folder, **options)
        if pending := faults[folder.parent.name]:
            raise BuildError(pending.pop())
        return await self.fetch(yard.image, timeout_s=60)

    def skipped():
        return dict(yard.sql("select task, reason from skipped_tasks"))

    monkeypatch.setattr(TaskEngine, "build", through_a_registry)
    for name in faults:
        yard.task(name, dockerfile=f"ENV A={name}")
    failing = [
        yard.task("broken", dockerfile="RUN exit 7"),
        yard.task("slow", toml="build_timeout_sec = 0.2\n", dockerfile="RUN sleep 60"),
    ]
    assert yard.evaluate("obey")["score"] == 1 and set(yard.trials()) == {"flaky"}
    reasons = skipped()
    assert len(reasons) == 6 and "no such host" in reasons["gone0"]
    assert "exit 7" in reasons["broken"] and "over 0.2 s" in reasons["slow"]
    for folder in failing:
        shutil.rmtree(folder)

    faults["gone0"] = ["toomanyrequests: You have reached your pull rate limit"]
    with pytest.raises(SandboxError, match=r"rate limit.*Nothing was started"):
        yard.evaluate("other", "def solve(self, query): pass")

    with yard.open(quick=True) as run:
        assert len(run.results.task.samples("search")) == 1
    with yard.open() as run:
        assert skipped() == {}
        faults |= {name: ["removed during the run"] for name in faults}
        with pytest.raises(SandboxError, match=r"broke in build.*tries again"):
            run.score("obey")
    assert yard.sql("from set_aside") == []
