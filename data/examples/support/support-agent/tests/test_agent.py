import json
from types import SimpleNamespace

from openai.types.chat import ChatCompletionMessage
from support_agent import help_centre, tools
from support_agent.agent import read_action, triage


def client_that_says(*replies):
    """A stand-in for the SDK's client, and the list of the requests that it gets."""
    waiting, requests = list(replies), []

    def create(**request):
        requests.append(request)
        message = ChatCompletionMessage(role="assistant", **waiting.pop(0))
        return SimpleNamespace(choices=[SimpleNamespace(message=message)])

    return SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=create))), requests


def test_a_tool_result_goes_back_to_the_model():
    function = {"name": "get_order", "arguments": '{"order_id": "1001"}'}
    call = {"id": "1", "type": "function", "function": function}
    client, requests = client_that_says({"tool_calls": [call]}, {"content": "cancel"})
    assert triage("Please stop order 1001.", client) == "cancel"
    assert "Copper Kettle" in requests[0]["messages"][0]["content"]
    assert "packing" in requests[1]["messages"][-1]["content"]


def test_an_unclear_reply_goes_to_a_person():
    assert read_action("Step: Replace.") == "replace"
    assert read_action("I am sorry to hear that.") == "escalate"


def test_an_unknown_order_is_reported_to_the_model():
    assert "error" in json.loads(tools.run("get_tracking", '{"order_id": "9"}'))


def test_search_finds_the_article():
    assert "induction" in help_centre.search("Will it work on induction?")[0]
