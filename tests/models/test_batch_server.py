"""The loopback server's batches are as the official clients expect them, field by field."""

import json

import anthropic
import openai
import pytest

from tests.support.batch_server import BatchServer

TURNS = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def server():
    with BatchServer() as server:
        server.item_script += [None, 500, "expired"]
        yield server


def test_anthropics_client(server):
    params = {"model": "claude-haiku-5-5", "max_tokens": 9, "messages": TURNS}
    requests = [{"custom_id": name, "params": params} for name in "abc"]
    options = {"base_url": server.anthropic_url, "api_key": "none", "_strict_response_validation": True}
    with anthropic.Anthropic(**options) as client:
        batches = client.messages.batches
        first, second = batches.create(requests=requests), batches.create(requests=requests)
        with pytest.raises(anthropic.BadRequestError):
            batches.delete(first.id)
        assert batches.cancel(second.id).processing_status == "canceling"
        assert [each.id for each in batches.list(limit=1)] == [second.id, first.id]
        kinds = {each.custom_id: each.result.type for each in batches.results(first.id)}
        assert kinds == {"a": "succeeded", "b": "errored", "c": "expired"}
        assert batches.retrieve(second.id).request_counts.canceled == 3
        assert batches.delete(first.id).message_batch_id == first.id
    assert [charge.share for charge in server.charges] == [0.5]


def test_openais_client(server):
    line = {"method": "POST", "url": "/v1/responses"}
    line["body"] = {"model": "gpt-6-luna", "max_output_tokens": 16, "input": TURNS}
    content = "".join(json.dumps(line | {"custom_id": name}) + "\n" for name in "abc").encode()
    with openai.OpenAI(base_url=server.url, api_key="none", _strict_response_validation=True) as client:
        expiry = {"anchor": "created_at", "seconds": 3600}
        file = client.files.create(file=("calls.jsonl", content), purpose="batch", expires_after=expiry)
        fields = {"input_file_id": file.id, "endpoint": "/v1/responses", "completion_window": "24h"}
        first, second = client.batches.create(**fields, metadata={"a": "b"}), client.batches.create(**fields)
        assert client.batches.cancel(second.id).status == "cancelling"
        cancelled, ended = client.batches.list(limit=1)
        assert (cancelled.status, ended.status, ended.id) == ("cancelled", "expired", first.id)
        assert ended.metadata == {"a": "b"} and ended.request_counts.completed == 1
        assert json.loads(client.files.content(ended.output_file_id).text)["custom_id"] == "a"
        assert len(client.files.content(ended.error_file_id).text.splitlines()) == 2
        assert client.files.delete(file.id).deleted
