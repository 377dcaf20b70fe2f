"""The workspace's secret, and what `serve` lets in."""

import re
import subprocess
from asyncio import to_thread
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from meta_harness.core.config.search import ServeConfig
from meta_harness.errors import InputError
from meta_harness.serving.access import Access
from meta_harness.store.layout import Layout
from meta_harness.store.login import password, viewer_link
from tests.support.releases import command, promote, served

TOKEN = "a-token-made-up-for-this-test"

PROPOSER = r"""
ask() {
    exec 3<>/dev/tcp/127.0.0.1/$0
    printf '%s HTTP/1.0\r\nHost: 127.0.0.1\r\nAuthorization: Bearer %s\r\nContent-Length: %s\r\n\r\n%s' \
        "$1" "$(cat ../store/prefect/password)" ${#2} "$2" >&3
    head -n 1 <&3 | cut -d ' ' -f 2 >> statuses
}
ask 'GET /' ''
ask 'POST /labels' '{"input": "made up", "label": "login"}'
ask 'POST /predict' '{"input": "made up"}'
"""


@pytest.fixture(autouse=True)
def _no_token_of_the_users(monkeypatch):
    monkeypatch.delenv("META_HARNESS_TOKEN", raising=False)


def test_the_secret_is_made_once_and_kept_private_and_out_of_git(folder):
    layout, path = Layout(folder.root), folder.root / "store/prefect/password"
    layout.ensure()
    with ThreadPoolExecutor(8) as pool:
        [secret] = set(pool.map(password, [layout] * 8))
    assert len(secret) == 48 and path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    assert command(folder, "token") == f"{secret}\n"
    assert command(folder, "token", "--header") == f"Authorization: Bearer {secret}\n"
    assert path.stat().st_mode & 0o777 == 0o600
    added = subprocess.check_output("git init -q && git add . && git ls-files", shell=True, cwd=folder.root)
    assert b"store/format.json" in added and b"prefect" not in added
    path.write_text("\n")
    assert password(layout) not in ("", secret)


async def test_the_token_host_and_origin_are_checked(folder):
    folder.configure(serve={"hosts": ["mine.example"]})
    token = password(Layout(folder.root))
    bearer = {"Authorization": f"Bearer {token}"}
    async with served(folder, logged_in=False) as client:
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer "}, 401),
            ({"Authorization": "Bearer wröng"}, 401),
            ({"Authorization": "Basic x"}, 401),
            (bearer, 404),
            ({"Authorization": f"Basic {b64encode(f'me:{token}'.encode()).decode()}"}, 404),
            ({**bearer, "Origin": client.url}, 404),
            ({**bearer, "Host": "Mine.example:80"}, 404),
            ({**bearer, "Host": "other.example"}, 403),
            ({**bearer, "Origin": "http://other.example"}, 403),
            ({**bearer, "Origin": "null"}, 403),
        ]:
            assert (await client.send("GET", "/absent", headers=headers))[0] == status, headers
        for query, status in ("", 401), ("?token=", 401), ("?token=%ff%C3%B6", 401), (f"?token={token}", 200):
            assert (await client.send("GET", f"/{query}"))[0] == status
        assert "meta-harness token" in (await client.predict("my parcel"))[1]["error"]
        assert (await client.label(input="my parcel", label="login"))[0] == 401
        assert await client.send("GET", "/healthz") == (200, {"status": "ok"})


async def test_a_token_of_your_own_replaces_the_workspaces_and_is_in_no_link(folder, monkeypatch):
    layout, config = Layout(folder.root), ServeConfig(token_env="TEST_TOKEN")
    Access(config, "server.example", layout)
    monkeypatch.setenv("TEST_TOKEN", "short")
    with pytest.raises(InputError, match="TEST_TOKEN"):
        Access(config, "server.example", layout)
    monkeypatch.setenv("TEST_TOKEN", TOKEN)
    folder.configure(serve={"token_env": "TEST_TOKEN"})
    assert command(folder, "token") == f"{TOKEN}\n"
    async with served(folder, logged_in=False) as client:
        assert viewer_link(client.url, layout, config) == f"{client.url}/"
        for token, status in (TOKEN, 200), (password(layout), 401):
            assert (await client.send("GET", "/", headers={"Authorization": f"Bearer {token}"}))[0] == status


def test_the_link_opens_the_viewer_and_its_cookie_gives_no_orders(folder, browse):
    folder.run_trials("ask")
    promote(folder, "ask")
    with subprocess.Popen(folder.command("serve", "--port", 0), stderr=subprocess.PIPE, text=True) as server:
        try:
            link = re.search(r"http://\S+", server.stderr.readline())[0]
            url, token = link.split("/?token=")
            with browse() as page:
                page.goto(link)
                assert page.url == f"{url}/"
                with page.expect_response("**/live") as refreshed:
                    pass
                assert refreshed.value.status == 200
                assert page.goto(f"{url}/lineage").status == 200
                [cookie] = page.context.cookies()
                assert token not in str(cookie) and cookie["httpOnly"]
                assert page.request.post(f"{url}/predict", data={"input": "my parcel"}).status == 401
                page.context.clear_cookies()
                assert page.goto(f"{url}/candidate?name=ask&token={token}").status == 200
                assert page.url == f"{url}/candidate?name=ask"
        finally:
            server.terminate()


async def test_a_command_proposer_can_neither_read_the_secret_nor_do_without(folder, model):
    await to_thread(folder.evaluate, "ask")
    await to_thread(promote, folder, "ask")

    def propose():
        with folder.open() as run:
            run.propose(run.analyze(), 1, 1)

    async with served(folder) as client:
        argv = ["bash", "-c", PROPOSER, str(urlsplit(client.url).port)]
        folder.configure(proposer={"kind": "command", "command": argv, "repairs": 0})
        await to_thread(propose)
        assert (await client.predict("my parcel"))[0] == 200
    assert (folder.root / "view/statuses").read_text().split() == ["401"] * 3
    assert folder.sql("from labels") == [] and not any("made up" in prompt for prompt in model.prompts)
