"""A user's own agent inside the task's container, and winners under Harbor's own `run`."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

import orjson
import pytest

from meta_harness.core.config.task import AppConfig
from meta_harness.errors import IncompleteError, InputError
from meta_harness.inputs.datasets.split import Sizes
from meta_harness.runtime.bundle import check_settings
from meta_harness.scaffold.examples import create_example
from meta_harness.scaffold.terminal import create_for_tasks
from tests.support.terminal import MCP_SERVER, bash

AGENT = """
import json, os, pathlib, subprocess, urllib.request

def ask(text):
    body = {"model": "scripted", "messages": [{"role": "user", "content": text}]}
    key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    reply = json.load(urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), key)))
    return reply["choices"][0]["message"]["content"]

def run(instruction):
    prompt = pathlib.Path(__file__).with_name("prompt.txt").read_text()
    for line in instruction.splitlines():
        subprocess.run(ask(prompt) if line == "ask" else line, shell=True, check=True)
"""
NO_PYTHON = "RUN rm -rf /usr/bin/python* /usr/lib/python* /usr/lib/*/libssl* && mkdir -m 777 /app"
LIST = 'curl -so /dev/null -H "x-api-key: $ANTHROPIC_API_KEY" $OPENAI_BASE_URL/models'
USE_TOOL = (
    'tools() { curl -sH "authorization: Bearer $OPENAI_API_KEY" "$META_HARNESS_TOOLS_URL$@"; }; '
    """tools '' | grep -q mine && tools /mine -d '{"touch": "done"}' >/dev/null"""
)
ALIVE = """#!/bin/bash
pgrep -fx 'sleep 601' && ! pgrep -fx 'sleep 602'
echo $((! $?)) >/logs/verifier/reward.txt
"""
DRIVER = """
def solve(self, query):
    shell = self.shell
    shell("mkdir sub && cd sub && export KEPT=1; twice() { echo $1$1; }; sleep 601 &")
    assert shell("twice $KEPT; echo no >&2; false") == {
        "stdout": "11\\n", "stderr": "no\\n", "exit_code": 1, "timed_out": False, "truncated": False
    }
    late = shell("echo early; sleep 602", timeout_s=2)
    assert (late.exit_code, late.stdout) == (124, "early\\n"), late
    after = shell("echo $PWD $KEPT; pgrep -cfx 'sleep 60[12]'; exit 3")
    assert (after.exit_code, after.stdout) == (3, "/app/sub 1\\n1\\n"), after
    long = shell("echo " + "x" * 200_000 + "end")
    assert long.truncated and long.stdout.endswith("xend\\n")
    program = self.interact("test -t 0 && read line && echo got-$line-$KEPT && sleep 603")
    seen = program.send("this\\n", wait_s=5).output
    assert "got-this-1" in seen + program.send(wait_s=0.1).output
    assert not (program.send("\\x03", wait_s=5).running and program.send(wait_s=5).running)
    assert [skill["name"] for skill in self.skills] == ["ship"]
    assert self.tools.call("local", say="hello") == "hello"
    shell("cd /app; " + self.model("What now?"))
"""


def as_app(yard, **settings):
    (agent := yard.root.parent / "agent").mkdir()
    (agent / "agent.py").write_text(AGENT)
    (agent / "prompt.txt").write_text("What now?")
    del yard.settings["search"]
    yard.configure(app={"root": "../agent", "entry": "agent:run", **settings})


def test_an_app_works_in_any_container_and_is_judged_like_a_harness(yard, model):
    model.reply = lambda prompt: (
        "p=pyt; pkill -f ${p}hon; ! which ${p}hon3 && test $(id -u) != 0 && touch done"
    )
    as_app(yard, env={"TOKEN": "$HOST_TOKEN"})
    yard.task("bare", "ask", '[agent]\nuser = "nobody"', dockerfile=NO_PYTHON)
    server = 'mcp_servers = [{name = "a", transport = "stdio", command = "python3", args = ["s.py", "mine"]}]'
    steps = '\nskills_dir = "skills"\n[[steps]]\nname = "read"\n[[steps]]\nname = "use"'
    files = {
        "steps/read/instruction.md": "cp $META_HARNESS_SKILLS/ship/SKILL.md done",
        "steps/use/instruction.md": f"rm done\n{USE_TOOL}",
        "environment/s.py": MCP_SERVER,
        "environment/skills/ship/SKILL.md": "Ship it.",
    }
    yard.task("tools", toml=server + steps, files=files)
    yard.task("crash", "touch done\necho $TOKEN\nexit 3")
    yard.task("slow", "sleep 600", "[agent]\ntimeout_sec = 1")
    yard.task("greedy", f"sleep 601 &\nsleep 602 & while :; do {LIST}; done", files={"tests/test.sh": ALIVE})
    yard.configure(terminal={"max_requests": 3})
    yard.cli("eval", "baseline", env={"HOST_TOKEN": "very-secret-token"})

    assert yard.trials("status, score, error_site") == {
        "bare": ("ok", 1, None),
        "tools": ("ok", 1, None),
        "crash": ("error", 1, "agent.py:run:14"),
        "slow": ("timeout", 0, None),
        "greedy": ("timeout", 1, None),
    }
    assert yard.sql("select input from steps where kind = 'model'") == [("What now?",)]
    [(printed,)] = yard.sql("select output from steps where kind = 'stdout'")
    assert "CalledProcessError" in printed and "very-secret" not in printed


def test_a_fault_of_the_provider_reaches_neither_the_app_nor_a_score(yard, model):
    model.api_key = "another"
    as_app(yard)
    yard.task("one", "ask")
    assert "401" in yard.invoke("eval", "baseline", status=1).stderr
    assert yard.trials() == {}


def test_nothing_is_proposed_for_an_app_that_cannot_start_and_a_missing_server_is_not_its_fault(yard):
    as_app(yard, env={"SERVERS": "{mcp_config}"})
    (yard.root.parent / "agent/agent.py").write_text("import absent\n" + AGENT)
    yard.task("one")
    yard.configure(proposer={"kind": "command", "command": ["true"]})
    with yard.open() as run:
        run.evaluate_pending()
        with pytest.raises(InputError, match=r"fails on every task.*No module named 'absent'"):
            run.propose(None, 1, 1)
    yard.task("deaf", toml='mcp_servers = [{name = "a", transport = "stdio", command = "absent"}]')
    with yard.open() as run, pytest.raises(IncompleteError, match="gave no tools"):
        run.evaluate_pending()


def test_mini_swe_agent_runs_unchanged_with_its_prompts_edited(yard, model, missing, tmp_path):
    if not (clients := os.environ.get("META_HARNESS_CLIENTS")):
        missing("mini-swe-agent is absent: run `source .ci/clients`")
    example = create_example(tmp_path / "example", "mini-swe-agent", free=True).root
    prompts = example / "agent/mini.yaml"
    prompts.write_text(prompts.read_text().replace("You are a helpful assistant", "You are thorough"))
    app = tomllib.loads((example / "meta-harness.toml").read_text())["app"]
    del yard.settings["search"]
    yard.configure(app=app | {"root": str(example / "agent"), "python": f"{clients}/venv/bin/python"})
    yard.task("one", "--help: make `done`, at $(once).")
    model.reply = lambda prompt: bash(
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
        if "made-it" in prompt
        else "touch done; printf made-%s it"
    )
    yard.invoke("eval", "baseline")

    assert yard.trials() == {"one": ("ok", 1)}
    first, second = yard.sql("select input, detail from steps where kind = 'model' order by step")
    assert "--help: make `done`, at $(once)." in first[0] and "made-it" in second[0]
    assert orjson.loads(first[1])["system"].startswith("You are thorough")


def test_harbor_runs_an_exported_harness_and_an_exported_app(yard, model, harbor, quick_compose, tmp_path):
    model.reply = lambda prompt: "touch done"
    instruction = 'test "$OPENAI_API_KEY $OPENAI_BASE_URL" = "made-up-key $LLM" && '
    instruction += "grep server.py $SERVERS && test -f $SKILLS/ship/SKILL.md && touch done"
    offers = 'skills_dir = "/app/skills"\n[[environment.mcp_servers]]\nname = "local"\ntransport = "stdio"\n'
    offers += 'command = "python3"\nargs = ["/app/server.py", "local"]'
    server = (Path(__file__).parents[1] / "support/mcp_server.py").read_text()
    files = {"environment/server.py": server, "environment/skills/ship/SKILL.md": "Ship it."}
    task = yard.task("one", instruction, offers, files, dockerfile="WORKDIR /app\nCOPY . .")
    yard.write("obey", DRIVER)
    yard.invoke("eval", "obey.py")
    assert yard.trials("status, score, error") == {"one": ("ok", 1, None)}
    yard.invoke("export", "harbor", "obey", tmp_path / "best-harness")
    as_app(yard, env={"LLM": "$OPENAI_BASE_URL", "SERVERS": "{mcp_config}", "SKILLS": "{skills_dir}"})
    yard.configure(model={"api_key_env": "OWN_KEY"})
    with yard.open():
        pass
    yard.invoke("export", "harbor", "baseline", tmp_path / "best-app")

    # Any other network mode has Harbor pull an image. Compose would wait ten seconds for `sleep` to stop.
    (task / "task.toml").write_text((task / "task.toml").read_text().replace("no-network", "public"))
    (task / "environment/docker-compose.yaml").write_text("services: {main: {stop_grace_period: 0s}}")
    agents = [{"import_path": f"{name}:Agent"} for name in ("best-harness", "best-app")]
    (tmp_path / "job.json").write_text(json.dumps({"agents": agents, "tasks": [{"path": str(task)}]}))
    program = Path(os.environ["META_HARNESS_HARBOR_PYTHON"]).with_name("harbor")
    env = {"PYTHONPATH": str(tmp_path), "OWN_KEY": "made-up-key", "HARBOR_TELEMETRY": "0"}
    done = subprocess.run(
        [program, "run", "--config", "job.json", "--jobs-dir", "jobs"],
        cwd=tmp_path,
        env=os.environ | env | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    found = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    results = {each["agent_info"]["name"]: each for each in found}
    assert {name: (each["exception_info"], each["verifier_result"]) for name, each in results.items()} == {
        name: (None, {"rewards": {"reward": 1}}) for name in ("obey", "baseline")
    }
    assert results["obey"]["agent_result"]["n_input_tokens"] > 0
    [trajectory] = tmp_path.glob("jobs/*/*/agent/trajectory.json")
    script = "import sys, harbor.models.trajectories as t; "
    script += "print(len(t.Trajectory.model_validate_json(open(sys.argv[1]).read()).steps))"
    assert harbor(script, trajectory) > 6
    assert not any(b"made-up-key" in path.read_bytes() for path in tmp_path.glob("best-*/*.json"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"command": ["sh", "-c", "agent '{instruction}'"]}, "must be a whole argument"),
        ({"entry": "agent:run", "hosts": ["localhost:5432"]}, "that task's network rules"),
        ({"prompt": "system.txt"}, "one call of the model"),
    ],
)
def test_settings_that_cannot_work_in_a_task_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        check_settings(AppConfig(**settings))


def test_init_deals_a_folder_of_tasks_into_splits(tmp_path):
    for name in "abcde":
        (tmp_path / "tasks" / name).mkdir(parents=True)
        (tmp_path / "tasks" / name / "task.toml").touch()
    created = create_for_tasks(tmp_path / "evals", tmp_path / "tasks", Sizes(), "", False, None)

    assert created.rows == {"search": 3, "test": 2}
    assert sorted(path.parent.name for path in created.root.glob("splits/*/*/task.toml")) == list("abcde")
    with pytest.raises(InputError, match="only 5 tasks"):
        create_for_tasks(tmp_path / "other", tmp_path / "tasks", Sizes(search=5), "", False, None)
