"""`Command.hosts` in every sandbox. Each address that is aimed at is a server of the test's own."""

import asyncio
import shutil
import socket
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import psutil
import pytest

from meta_harness.core.config.search import SandboxConfig
from meta_harness.errors import SandboxError
from meta_harness.sandbox import Command, connector, open_sandbox
from meta_harness.sandbox.engine import OWNER
from tests.support.confined import output, run, script


@pytest.fixture(params=["local", "local-5.13", "docker"])
def sandbox(request, tmp_path):
    image = {"image": request.getfixturevalue("docker_image")} if request.param == "docker" else {}
    config = SandboxConfig(kind=request.param.partition("-")[0], **image)
    sandbox = open_sandbox(config, owner=tmp_path, hidden=())
    if request.param == "local-5.13":
        sandbox.abi = 1
    return sandbox


class Echo:
    """A server that sends back what it gets, and tells of each connection's end."""

    def __init__(self):
        self.connections = 0
        self.ended = asyncio.Queue()

    async def __call__(self, reader, writer):
        self.connections += 1
        try:
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()
        except ConnectionError:
            pass
        finally:
            writer.close()
            self.ended.put_nowait(None)


@pytest.fixture
async def serve():
    async def serve(handler=None, address="127.0.0.1"):
        handler = handler or Echo()
        server = await asyncio.start_server(handler, address, 0, backlog=512)
        stack.callback(server.close)
        handler.port = server.sockets[0].getsockname()[1]
        return handler

    async with AsyncExitStack() as stack:
        yield serve


async def test_every_way_of_connecting_reaches_a_host(sandbox, serve):
    server = await serve()
    code = """
        import asyncio, concurrent.futures, subprocess, threading
        port = int(sys.argv[1])
        def echo(data, host="127.0.0.1", timeout=None):
            with socket.create_connection((host, port), timeout) as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                def send():
                    connection.sendall(data)
                    connection.shutdown(socket.SHUT_WR)
                threading.Thread(target=send).start()
                return connection.makefile("rb").read() == data
        async def one(number):
            reader, writer = await asyncio.open_connection("localhost", port)
            writer.write(b"%d" % number)
            writer.write_eof()
            return int(await reader.read())
        async def many():
            return await asyncio.gather(*map(one, range(200))) == list(range(200))
        # A connection that nobody reads must hold up no other.
        stalled = socket.create_connection(("127.0.0.1", port), 0.2)
        attempt("unbounded", lambda: stalled.sendall(bytes(2**28)))
        print(echo(os.urandom(2**23)), echo(b"x", "localhost", 30), asyncio.run(many()))
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            print(all(threads.map(echo, [b"%d" % number for number in range(50)])), flush=True)
        subprocess.run(["bash", "-c", f"exec 3<>/dev/tcp/127.0.0.1/{port}; echo True >&3; head -1 <&3"])
    """
    assert await output(sandbox, code, server.port, hosts=(f"localhost:{server.port}",)) == ["True"] * 5


async def test_nothing_else_is_reached(sandbox, serve, tmp_path):
    allowed, other = await serve(), await serve()
    twin, unix = Echo(), Echo()
    code = """
        allowed, other, path = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
        def fast_open():
            socket.socket().sendto(b"x", socket.MSG_FASTOPEN, ("127.0.0.1", other))
        def used_again():
            connection = socket.create_connection(("127.0.0.1", allowed))
            connection.connect(("127.0.0.1", other))
        attempt("allowed", lambda: socket.create_connection(("127.0.0.1", allowed)))
        attempt("port", lambda: socket.create_connection(("127.0.0.1", other)))
        attempt("address", lambda: socket.create_connection(("127.0.0.2", allowed)))
        attempt("mapped", lambda: socket.create_connection(("::ffff:127.0.0.1", other)))
        attempt("fast-open", fast_open)
        attempt("again", used_again)
        attempt("unix", lambda: socket.socket(socket.AF_UNIX).connect(path))
        os.symlink(path, "link")
        attempt("link", lambda: socket.socket(socket.AF_UNIX).connect("link"))
        attempt("", lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("127.0.0.1", allowed)))
    """
    path = tmp_path / "socket"
    async with (
        await asyncio.start_server(twin, "127.0.0.2", allowed.port),
        await asyncio.start_unix_server(unix, path),
    ):
        with socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as datagrams:
            datagrams.bind(("127.0.0.1", allowed.port))
            hosts = (f"127.0.0.1:{allowed.port}",)
            assert await output(sandbox, code, allowed.port, other.port, path, hosts=hosts) == ["allowed"]
            with pytest.raises(BlockingIOError):
                datagrams.recv(1)
    assert other.connections == twin.connections == unix.connections == 0


async def test_connections_end_with_the_program_and_with_the_sandbox(sandbox, serve):
    server = await serve()
    code = """
        closed, kept = (socket.create_connection(("127.0.0.1", int(sys.argv[1])), 30) for _ in range(2))
        kept.send(b"x")
        print(kept.recv(1), flush=True)
        closed.close()
        time.sleep(60)
    """
    hosts = (f"127.0.0.1:{server.port}",)
    async with asyncio.timeout(50):
        async with sandbox.spawn(script(sandbox, code, server.port, hosts=hosts)) as process:
            assert await process.stdout.readline() == b"b'x'\n"
            await server.ended.get()
            assert server.ended.empty()
        await server.ended.get()


async def test_a_name_is_resolved_only_if_it_is_a_host(sandbox, serve, missing):
    name = socket.gethostname()
    try:
        server = await serve(address=socket.gethostbyname(name))
    except OSError:
        missing("needs a machine whose own name resolves")
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        code = """
            def echo(host, port):
                with socket.create_connection((host, int(port))) as connection:
                    connection.send(b"x")
                    return connection.recv(1)
            print(echo(*sys.argv[1:3]))
            attempt("down", lambda: echo("127.0.0.1", sys.argv[3]))
            attempt("unlisted", lambda: socket.getaddrinfo("unlisted.invalid", 80))
        """
        port = down.getsockname()[1]
        hosts = (f"{name.upper()}:{server.port}", f"127.0.0.1:{port}")
        assert await output(sandbox, code, name, server.port, port, hosts=hosts) == ["b'x'"]


async def test_an_address_beyond_loopback_keeps_its_number(sandbox, serve, missing):
    own = [
        each.address
        for found in psutil.net_if_addrs().values()
        for each in found
        if each.family == socket.AF_INET
    ]
    address = next((each for each in own if not each.startswith("127.")), None) or missing("needs an address")
    allowed, other = await serve(address=address), await serve(address=address)
    code = """
        def echo(port):
            connection = socket.create_connection((sys.argv[1], port))
            connection.send(b"x")
            assert connection.recv(1) == b"x"
        for port in sys.argv[2:]:
            attempt(port, lambda: echo(port))
    """
    hosts = (f"{address}:{allowed.port}",)
    assert await output(sandbox, code, address, allowed.port, other.port, hosts=hosts) == [str(allowed.port)]


def test_a_name_follows_its_address_and_outlasts_a_failure_of_dns(monkeypatch):
    answers = iter(["192.0.2.1", None, "192.0.2.2"])

    def resolve(*_, **__):
        if not (address := next(answers)):
            raise socket.gaierror
        return [(socket.AF_INET, 0, 0, "", (address, 0))]

    def destination(address, port):
        return names.destination(socket.AF_INET, bytes(2) + port.to_bytes(2) + socket.inet_aton(address))

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(connector, "_RESOLVE_EVERY_S", 0)
    names = connector.Connector([("db", 5432)], ["db"], 1)
    lines = [names.hosts_file().splitlines()[1:] for _ in range(3)]
    assert lines == [[b"192.0.2.1 db"], [b"192.0.2.1 db"], [b"192.0.2.2 db"]]
    assert destination("192.0.2.2", 5432) == ("192.0.2.2", 5432)
    with pytest.raises(PermissionError):
        destination("192.0.2.2", 5433)


async def test_what_apps_commonly_use_works(sandbox, serve):
    code = """
        import concurrent.futures, multiprocessing, sqlite3, ssl
        from multiprocessing import shared_memory
        ssl.create_default_context()
        database = sqlite3.connect("app.db")
        print(*database.execute("pragma journal_mode = wal").fetchone())
        for method in "fork", "spawn", "forkserver":
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                print(pool.submit(abs, -1).result())
        with multiprocessing.Manager() as manager:
            print(manager.dict(a=2)["a"], multiprocessing.Value("i", 3).value)
        block = shared_memory.SharedMemory(create=True, size=1)
        block.buf[0] = 4
        again = shared_memory.SharedMemory(block.name)
        print(again.buf[0])
        block.unlink()
        attempt("unlinked", lambda: shared_memory.SharedMemory(block.name))
    """
    hosts = (f"127.0.0.1:{(await serve()).port}",)
    assert await output(sandbox, code, hosts=hosts) == ["wal", "1", "1", "1", "2", "3", "4"]


async def test_the_local_sandbox_neither_listens_nor_shares_memory(local_sandbox, serve):
    code = """
        attempt("listen", lambda: socket.socket().listen())
        attempt("bind", lambda: socket.socket().bind(("127.0.0.1", 0)))
        attempt("abstract", lambda: socket.socket(socket.AF_UNIX).bind("\\0" + sys.argv[1]))
        attempt("ip-options", lambda: socket.socket().setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, b""))
        attempt("theirs", lambda: open(sys.argv[1], "r+"))
        attempt("removed", lambda: os.unlink(sys.argv[1]))
        os.open("/dev/shm/own", os.O_RDWR | os.O_CREAT)
        attempt("own", lambda: open("/dev/shm/own", "r+"))
        if not os.fork():
            os.setpgid(0, 0)
            attempt("another-trials", lambda: open("/dev/shm/own", "r+"))
            os._exit(0)
        os.wait()
    """
    hosts = (f"127.0.0.1:{(await serve()).port}",)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as theirs:
        assert await output(local_sandbox, code, theirs.name, hosts=hosts) == ["own"]


async def test_node_fetches_in_the_local_sandbox(local_sandbox, serve, missing):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")
        writer.close()

    node = Path(shutil.which("node") or missing("needs Node")).resolve()
    port = (await serve(answer)).port
    code = f"fetch('http://localhost:{port}').then(reply => reply.text()).then(console.log)"
    command = Command((str(node), "-e", code), readable=(node.parents[1],), hosts=(f"127.0.0.1:{port}",))
    assert await run(local_sandbox, command) == (0, "hi\n", "")


async def test_a_lost_forwarder_is_not_the_programs_fault(docker_image, serve, tmp_path):
    sandbox = open_sandbox(SandboxConfig(kind="docker", image=docker_image), owner=tmp_path, hidden=())
    api, ours = sandbox._engine.api, {"label": f"{OWNER}={tmp_path}"}
    command = Command(("sleep", "60"), hosts=(f"127.0.0.1:{(await serve()).port}",))
    async with sandbox.spawn(command) as process:
        [forwarder] = api.containers(filters=ours | {"name": "forwarder"})
        api.kill(forwarder["Id"])
        with pytest.raises(SandboxError, match="stopped from outside"):
            await process.wait()
    assert api.containers(all=True, filters=ours) == []


@pytest.mark.parametrize("entry", ["db", "db:0", "db:65536", "a b:1", "a..b:1", ":1", "db\n:1"])
def test_a_malformed_host_is_refused(entry):
    with pytest.raises(SandboxError, match="not a host and a port"):
        Command(("true",), hosts=(entry,)).destinations()
