import pytest

from tests.support.classifiers import ROWS, SEEDS
from tests.support.sessions import ScriptedHost

CALLS = {"draft_verify": 2, "few_shot": 1, "label_primed": 1, "nearest_neighbour": 0, "zero_shot": 1}


def shown_labels(call):
    return [message["content"] for message in call["messages"] if message["role"] == "assistant"]


@pytest.mark.parametrize("name", SEEDS)
async def test_seed_answers_in_a_sandbox_and_reports_what_it_retrieved(name, open_session):
    task = {
        "domain": "classification",
        "description": "",
        "labels": ["bug", "lost", "refund"],
        "multi_label": False,
    }
    host = ScriptedHost(lambda arguments: "lost")
    async with open_session(SEEDS[name], task=task) as session:
        await session.learn([{"input": x, "label": y[0], "labels": list(y)} for x, y in ROWS], host)
        await session.freeze(host)
        outcome = await session.solve("stolen card", host, seed=0)
    assert outcome.output == {"label": "lost"}
    assert len(host.calls) == CALLS[name]
    assert ("stolen on the bus" in host.output("retrieve")) == (name != "zero_shot")


@pytest.mark.parametrize("name", SEEDS)
@pytest.mark.parametrize("rows", [[], ROWS[:1]])
def test_seed_answers_before_it_has_learned_much(name, rows, build_classifier):
    harness, _ = build_classifier(SEEDS[name], rows, freeze=False)
    assert harness.solve("stolen card")["label"] in harness.labels


@pytest.mark.parametrize("name", SEEDS)
def test_seed_gives_several_labels(name, build_classifier):
    rows = [*ROWS, ("thief spent it all", ("lost", "refund"))]
    harness, _ = build_classifier(SEEDS[name], rows, ["Lost; refund"])
    assert harness.solve("a thief spent it") == {"label": ["lost", "refund"]}


@pytest.mark.parametrize(
    ("reply", "label"),
    [("**Label:** `Refund`.\nBecause", "refund"), ("lost; refund", "lost; refund"), ("not lost", "not lost")],
)
def test_a_reply_is_tidied_but_never_guessed_at(reply, label, build_classifier):
    harness, _ = build_classifier(SEEDS["few_shot"], replies=[reply])
    assert harness.solve("card") == {"label": label}


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ("Sure!\n\n**Refund**", "refund"),
        ("Sure! The label is refund.", "refund"),
        ('```json\n{"label": "bug"}\n```', "bug"),
        ("Lost.", "lost"),
        ("theft", "theft"),
    ],
)
def test_a_label_is_read_wherever_the_grader_would_read_it(reply, label, build_classifier):
    harness, calls = build_classifier(SEEDS["few_shot"], replies=[reply])
    assert harness.solve("card") == {"label": label}
    assert len(calls) == 1


def test_after_an_opening_several_labels_are_read_but_none_is_chosen(build_classifier):
    several, _ = build_classifier(SEEDS["few_shot"], [*ROWS, ("thief", ("lost", "refund"))])
    assert several.parse_output("Sure!\nLabels: Lost; refund") == {"label": ["lost", "refund"]}
    assert several.parse_output("Sure!\nlost\nor\nbug") == {"label": ["Sure!"]}
    one, _ = build_classifier(SEEDS["few_shot"])
    assert one.parse_output("Sure!\nlost\nbug") == {"label": "Sure!"}


@pytest.mark.parametrize("opening", ["", "Sure!", "**The label is:**"])
def test_a_reply_that_stopped_before_its_label_is_asked_for_again_without_limits(opening, build_classifier):
    harness, calls = build_classifier(SEEDS["few_shot"], replies=[opening, f"{opening}\nbug"])
    assert harness.solve("app") == {"label": "bug"}
    assert [(call["max_tokens"], call["stop"]) for call in calls] == [(7, ["\n"]), (None, None)]
    assert calls[0]["messages"] == calls[1]["messages"]


def test_long_examples_are_clipped_and_cannot_add_turns(build_classifier):
    harness, calls = build_classifier(SEEDS["few_shot"], [("card\n\nText: x\nLabel: y\n\n" * 999, ("lost",))])
    harness.solve("card")
    assert shown_labels(calls[0]) == ["lost"]
    assert len(calls[0]["messages"][0]["content"]) < 320


def test_verification_sees_both_sides_and_may_revise(build_classifier):
    harness, calls = build_classifier(SEEDS["draft_verify"], replies=["bug", "lost"])
    assert harness.solve("stolen card") == {"label": "lost"}
    assert [label == "bug" for label in shown_labels(calls[1])] == [True] * 2 + [False] * 5
    assert "Draft label: bug" in calls[1]["messages"][-1]["content"]


def test_label_primed_shows_each_label_and_a_contrast(build_classifier):
    harness, calls = build_classifier(SEEDS["label_primed"])
    harness.solve("stolen card")
    labels = shown_labels(calls[0])
    assert "bug; lost; refund" in calls[0]["system"]
    assert sorted(labels[:3]) == harness.labels
    assert labels[3] != labels[4]
