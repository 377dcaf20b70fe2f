"""A real S3 server, SeaweedFS, on loopback ports with made-up keys."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

BUCKET = "team"
_PORTS = [f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]


@dataclass(frozen=True)
class S3Server:
    env: dict[str, str]
    """With these, a client reaches this server and nothing else."""
    read_only: dict[str, str]
    """Keys to put in the place of those."""

    def new_url(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}"

    def client(self):
        import botocore.config
        import botocore.session

        return botocore.session.Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )


def find_weed():
    return shutil.which(os.environ.get("META_HARNESS_WEED", "/var/cache/meta-harness-ci/seaweedfs/bin/weed"))


@contextmanager
def seaweedfs(folder):
    from botocore.exceptions import BotoCoreError, ClientError

    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
        ports = {name: each.getsockname()[1] for name, each in zip(_PORTS, listeners, strict=True)}
    keys = {"accessKey": secrets.token_hex(8), "secretKey": secrets.token_hex(16)}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    readers = {"accessKey": secrets.token_hex(8), "secretKey": secrets.token_hex(16)}
    reader = {"name": "reader", "credentials": [readers], "actions": ["Read", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, reader]}))
    command = [
        *(find_weed(), "-logtostderr", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-master.raftHashicorp"),
        *(
            "-master.electionTimeout=200ms",
            "-master.heartbeatInterval=100ms",
            "-volume.max=20",
            "-volume.minFreeSpace=0",
        ),
        *("-s3", f"-s3.config={folder}/s3.json", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    server = S3Server(
        {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": keys["accessKey"],
            "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        },
        {"AWS_ACCESS_KEY_ID": readers["accessKey"], "AWS_SECRET_ACCESS_KEY": readers["secretKey"]},
    )
    log = folder / "weed.log"
    with log.open("wb") as output:
        # Just after its start, the server waits 15 s before it makes a second volume.
        settings = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        process = subprocess.Popen(command, cwd=folder, env=settings, stdout=output, stderr=output)
    try:
        client, deadline = server.client(), time.monotonic() + 120
        while True:
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key="ready", Body=b"yes")
                break
            except (BotoCoreError, ClientError):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(0.1)
        yield server
    finally:
        process.kill()
        process.wait()
        for name, port in ports.items():
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def s3_server(missing, tmp_path_factory):
    if not find_weed():
        missing("SeaweedFS is not installed: `source .ci/seaweedfs`")
    with seaweedfs(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def remote_url(s3_server, monkeypatch):
    """An empty remote. The variables that lead to it are set, and no others of AWS."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_url()
