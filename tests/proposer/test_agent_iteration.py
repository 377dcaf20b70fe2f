"""The agent and the command on a real workspace, with its real view, checks and store."""

import json

from meta_harness.proposer import iteration
from tests.support.messages_server import KEY, MessagesServer, Turn, call, proposal, text, thinking
from tests.support.workspaces import harness

# It also reports whether a draft can read the test split while `try` runs it.
DRAFT = """
def solve(self, query):
    try:
        self.log("found", open({path!r}).read())
    except OSError:
        self.log("found", "nothing there")
    return {{"label": self.model("Ticket: " + query)}}
"""


def script(root, search_id, test_id):
    sealed = str(root / "test.csv")
    allowed = Turn(
        thinking("Study, then write."),
        call("sql", query="FROM samples"),
        call("bash", command=f"grep -rh 'test ticket' .; cat candidates/ask/trajectory/{search_id}.jsonl"),
        *proposal("framed", harness(DRAFT.format(path=sealed)), "ask"),
        call("diff", candidate="framed"),
        call("try", name="framed", sample_ids=[search_id]),
        call("check"),
    )
    refused = Turn(
        call("sql", query=f"FROM '{sealed}'"),
        call("bash", command=f"ln -s {sealed} link; cat link"),
        call("str_replace_based_edit_tool", command="view", path="link"),
        call("diff", candidate=sealed),
        call("try", name="framed", sample_ids=[test_id]),
    )
    return allowed, refused, Turn(text("Done."))


def test_the_agent_adds_a_candidate_and_never_sees_the_test_split(folder, sandbox_config, monkeypatch):
    monkeypatch.setenv("PROPOSER_KEY", KEY)
    folder.configure(sandbox=sandbox_config.model_dump())
    with folder.open() as run:
        seed = run.results.resolve("ask.py")
        for split in "search", "test":
            run.loop.wait(run.evaluator.evaluate(seed, split))
        ids = [run.results.task.samples(split)[0].sample_id for split in ("search", "test")]
    server = MessagesServer(script(folder.root, *ids))
    with server.in_thread():
        folder.configure(proposer={"kind": "claude", "base_url": server.url, "api_key_env": "PROPOSER_KEY"})
        with folder.open() as run:
            iteration.prepare(run.evaluator)
            result = run.loop.wait(iteration.propose(run.evaluator, run.analyze(), 1, 1))
            assert run.budget.spent_usd > 0
    assert (result.status, result.candidates) == ("proposed", ("framed",))
    steps = folder.sql("select output, detail from proposer_steps where kind = 'tool' order by step")
    assert [json.loads(detail)["is_error"] for _, detail in steps] == [False] * 7 + [True] * 5
    heard = "\n".join(output for output, _ in steps)
    for expected in "search ticket 0", "nothing there", "proposals/framed: passes":
        assert expected in heard
    assert "test ticket" not in heard


def test_the_agent_edits_an_app_and_never_sees_its_secrets(app, sandbox_config, monkeypatch):
    monkeypatch.setenv("PROPOSER_KEY", KEY)
    app.edit({".env": "KEY=hush-hush"})
    app.configure(sandbox=sandbox_config.model_dump())
    app.baseline()
    [(sample,)] = app.sql("select min(sample_id) from trials where split = 'search'")
    described = json.dumps({"parent": "baseline", "hypothesis": "A shorter reply is read better."})
    edit = f"""mkdir -p proposals/short/app/prompts; echo '{described}' > proposals/short/proposal.json
        file=app/prompts/triage.txt; (cat candidates/baseline/$file; echo 'One word.') > proposals/short/$file
        grep -r hush . {app.app}; true"""
    work = Turn(
        call("bash", command=edit),
        call("diff", candidate="short"),
        call("try", name="short", sample_ids=[sample]),
        call("check"),
    )
    server = MessagesServer((work, Turn(text("Done."))))
    with server.in_thread():
        app.configure(proposer={"kind": "claude", "base_url": server.url, "api_key_env": "PROPOSER_KEY"})
        with app.open() as run:
            iteration.prepare(run.evaluator)
            result = run.loop.wait(iteration.propose(run.evaluator, run.analyze(), 1, 1))
    assert (result.status, result.candidates) == ("proposed", ("short",))
    steps = app.sql("select output, detail from proposer_steps where kind = 'tool' order by step")
    assert [json.loads(detail)["is_error"] for _, detail in steps] == [False] * 4
    heard = "\n".join(output for output, _ in steps)
    assert "+One word." in heard and "proposals/short: passes" in heard and "hush-hush" not in heard


def test_a_command_adds_a_candidate_and_never_sees_the_test_split(folder):
    source = harness(DRAFT.format(path="absent"))
    command = f"""grep -r 'test ticket' . {folder.root}; cat {folder.root}/test.csv
        cat > heard; head -c $(wc -c < INSTRUCTIONS.md) heard | cmp - INSTRUCTIONS.md || exit
        grep -q '^# Findings' heard || exit
        mkdir proposals/framed; cd proposals/framed; echo "$0" > harness.py; echo "$1" > proposal.json"""
    described = json.dumps({"parent": "ask", "hypothesis": "A frame helps."})
    folder.configure(proposer={"kind": "command", "command": ["sh", "-c", command, source, described]})
    folder.run_trials("ask")
    with folder.open() as run:
        result = run.loop.wait(iteration.propose(run.evaluator, run.analyze(), 1, 1))
    assert (result.status, result.candidates) == ("proposed", ("framed",))
    assert not folder.sql("from proposer_steps where output like '%test ticket%'")
