import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meta_harness.core.excerpt import Excerpt
from meta_harness.domains.terminal.environment import MAX_OUTPUT_BYTES, CommandResult
from meta_harness.domains.terminal.environment.channel import Splitter
from meta_harness.errors import RequestError
from tests.support.environments import exists, programs


@pytest.fixture(params=["bash", "sh"])
async def shell(request, environment):
    gone = "/usr/bin/python3*" + (" /usr/bin/bash" if request.param == "sh" else "")
    assert (await environment.exec(f"rm {gone}")).exit_code == 0
    return environment.shell()


async def out(shell, command):
    result = await shell.run(command, timeout_s=30)
    assert result.exit_code == 0, result
    return result.stdout


async def until(program, text):
    seen = ""
    async with asyncio.timeout(30):
        while text not in seen:
            seen += (await program.read(quiet_s=0.01)).output
    return seen


async def test_state_lasts_and_no_command_wedges_the_shell(shell):
    assert await shell.run("pwd; printf oops >&2; (exit 3)") == CommandResult("/app\n", "oops", 3)
    await out(shell, "cd /etc; export A='x \"y\"\nz'; unset HOME; f() { echo called; }")
    assert await out(shell, "f") == "called\n"
    for command, exit_code in [
        ("cat; read line", 1),
        ("echo 'unclosed", 2),
        ("exec >/dev/null 2>&1 </dev/null", 0),
        ("printf() { :; }; IFS=0; set -x", 0),
        ("exit 7", 7),
        ("set -e; false", 1),
        ("exec true", 0),
        ("kill -9 $$", 137),
        ("kill -9 -1 $$", 137),
    ]:
        assert (await shell.run(command, timeout_s=30)).exit_code == exit_code, command
        assert await out(shell, 'echo "$PWD $A ${HOME-none}"') == '/etc x "y"\nz none\n', command
    assert await out(shell, "cat <<'EOF'\n$A 'é'\nEOF") == "$A 'é'\n"
    with pytest.raises(RequestError, match="NUL"):
        await shell.run("echo \0")


async def test_a_timeout_kills_its_command_and_spares_services(shell, environment):
    await out(shell, "cp /bin/sleep /tmp/doomed; cp /bin/dash /tmp/service; cd /tmp; export A=1")
    await out(shell, "./service -c 'while echo tick; do echo >>beats; sleep 0.02; done' &")
    stubborn = "trap '' TERM; echo begun >&2; (./doomed 99 &); setsid ./doomed 99 & ./doomed 99; touch after"
    result = await shell.run(stubborn, timeout_s=1)
    assert (result.timed_out, result.exit_code, result.stderr) == (True, 124, "begun\n")
    assert (await shell.run("while :; do :; done", timeout_s=0.1)).timed_out
    assert "1 /tmp\n" in await out(shell, "test ! -e after && echo $A $PWD")
    await out(shell, "rm beats; until [ -e beats ]; do sleep 0.02; done")
    assert await programs(environment) & {"service", "doomed"} == {"service"}


async def test_a_talkative_service_spoils_neither_itself_nor_the_shell(shell, environment):
    await out(shell, "cp /bin/dash /tmp/service; cd /tmp; export A=1")
    await out(shell, "./service -c 'while echo touch spoiled; do for n in $(seq 50); do :; done; done' &")
    for number in range(10):
        await out(shell, f"export B={number}")
        assert (await shell.run("sleep 9", timeout_s=0.05)).timed_out
        assert f"1 {number} /tmp\n" in await out(shell, "test ! -e spoiled && echo $A $B $PWD")
    assert "service" in await programs(environment)


async def test_output_is_bounded_and_may_be_binary(environment):
    shell = environment.shell()
    result = await shell.run("seq 200000")
    whole, half = "".join(f"{n}\n" for n in range(1, 200001)), MAX_OUTPUT_BYTES // 2
    omitted = len(whole) - MAX_OUTPUT_BYTES
    assert result.stdout == f"{whole[:half]}\n[... {omitted} bytes omitted ...]\n{whole[-half:]}"
    assert result.truncated
    assert await out(shell, r"printf 'a\0\377\036'") == "a\0\ufffd\x1e"
    flood = await shell.run("yes", timeout_s=0.3)
    assert flood.timed_out and len(flood.stdout) < MAX_OUTPUT_BYTES + 100
    assert await out(shell, f"echo {'x' * 200_000} | wc -c") == "200001\n"


async def test_cancelling_kills_the_command_and_concurrent_commands_take_turns(environment):
    shell = environment.shell()
    running = asyncio.create_task(shell.run("touch /begun; tail -f /dev/null"))
    await exists(environment, "/begun")
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert "tail" not in await programs(environment)
    assert await asyncio.gather(*(out(shell, f"printf {n}") for n in range(9))) == list("012345678")


async def test_an_interactive_program_gets_a_terminal_and_the_shells_state(shell, environment):
    await out(shell, "cd /etc; export A=1")
    program = await shell.open('stty size; printf "name? "; read n; echo "$n:$A:$PWD"; cat')
    assert "24 80" in await until(program, "name? ")
    program.send("ada\n")
    await until(program, "ada:1:/etc")
    program.send("\x04")
    async with asyncio.timeout(30):
        while (await program.read()).running:
            pass
    stubborn = await shell.open("trap '' HUP; echo up; tail -f /dev/null")
    await until(stubborn, "up")
    await stubborn.close()
    assert "tail" not in await programs(environment)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([b"\x1e", b"a", b"b", b"\x1eab", b"E"])), st.integers(1, 9))
def test_marks_are_found_wherever_the_stream_is_cut(parts, size):
    def split(chunks):
        splitter = Splitter(b"\x1eab")
        pieces = (piece for chunk in chunks for piece in splitter.feed(chunk))
        return b"".join(data + (b"<" + letter + b">" if letter else b"") for data, letter in pieces)

    stream = b"".join(parts) + b"..\x1eabE"
    cut = split(stream[at : at + size] for at in range(0, len(stream), size))
    assert cut == split([stream]) and cut.endswith(b"<E>")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("abc", max_size=9)), st.integers(2, 30))
def test_a_capture_keeps_head_and_tail(pieces, limit):
    capture, whole = Excerpt(limit), "".join(pieces)
    for piece in pieces:
        capture.add(piece.encode())
    assert capture.omitted == max(0, len(whole) - limit)
    assert capture.text().startswith(whole[: limit // 2]) and capture.text().endswith(whole[-(limit // 2) :])
