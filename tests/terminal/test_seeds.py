from tests.support.terminal import bash


def run_seed(yard, name):
    with yard.open() as run:
        run.loop.wait(run.evaluator.evaluate(run.results.resolve(name)))


def test_the_loop_survives_bad_calls_and_drives_an_interactive_program(yard, model):
    keys = "import os; os.isatty(0) and open('done', 'w'); print(6 * 7)\n"
    turns = iter(
        [
            "word " * 2000,
            [{"name": "nope", "arguments": {}}, {"name": "bash", "arguments": {"command": 3}}],
            [{"name": "bash", "arguments": {"command": "sleep 60", "timeout_s": 0.2}}],
            bash("seq 100000"),
            [{"name": "terminal", "arguments": {"start": "python3 -q", "wait_s": 30}}],
            [{"name": "terminal", "arguments": {"keys": keys, "wait_s": 30}}],
            bash("until [ -e done ]; do sleep 0.1; done"),
            "Done.",
        ]
    )
    model.reply = lambda prompt: next(turns) if "Use the REPL." in prompt else "ok"
    yard.configure(model={"max_tokens": 1024})
    yard.task("repl", "Use the REPL.")
    run_seed(yard, "tool_loop")
    assert yard.trials("status, score, calls") == {"repl": ("ok", 1, 8)}
    for told in (
        "cut off",
        "no tool `nope`",
        "refused",
        "timed out",
        "left out",
        "100000",
        ">>>",
        "still running",
    ):
        assert told in model.prompts[-1]
    assert len(model.prompts[-1]) < 20_000


def test_the_loop_goes_on_when_its_context_is_full(yard, model):
    commands = iter([*(f"seq {n}000 {n}400" for n in range(1, 13)), "touch done"])

    def reply(prompt):
        if prompt.endswith("still to do."):
            return "MY NOTES"
        return bash(command) if (command := next(commands, None)) else "Done."

    model.reply, model.context_tokens = reply, 2500
    yard.task("long", "THE TASK")
    run_seed(yard, "tool_loop")
    assert yard.trials() == {"long": ("ok", 1)}
    assert yard.sql("select count(*) >= 2 from steps where input = 'compacted'") == [(True,)]
    assert all("THE TASK" in prompt for prompt in model.prompts) and "MY NOTES" in model.prompts[-1]


def test_a_snapshot_that_fails_adds_nothing(yard, model):
    yard.task("bare", "Wait.", dockerfile="RUN rm /bin/sed")
    run_seed(yard, "env_bootstrap")
    assert model.requests[0]["messages"][-1] == {"role": "user", "content": "Wait."}
