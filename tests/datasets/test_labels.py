import pytest
from hypothesis import given
from hypothesis import strategies as st

from meta_harness.harness.labels import normalize, read_label


@pytest.mark.parametrize(
    "reply",
    [
        "Card_Arrival",
        " card   arrival.\n",
        '"card arrival".',
        "**Card arrival.**",
        "`card_arrival`",
        "_card arrival_",
        "“ＣＡＲＤ\xa0arrival”",
        "\u200bcard arrival。",
    ],
)
def test_dressing_is_ignored(reply):
    assert normalize(reply) == "card arrival"


def test_different_labels_stay_apart():
    labels = ["C", "C++", "C#", "C*", "-1", "1", "+1", "007", "7", ".5", "5", "1.0", "10", ".NET", "NET"]
    labels += [
        "*",
        "**",
        "***",
        "****",
        "*****",
        ".",
        "...",
        "_",
        "?",
        "a, b",
        "a",
        "not a",
        "a-b",
        "a b",
        "",
    ]
    assert len({normalize(label) for label in labels}) == len(labels)


@given(st.text("aB1 _*\"'.`“”。\n#") | st.text())
def test_normalizing_twice_changes_nothing(text):
    assert normalize(normalize(text)) == normalize(text)


KNOWN = {"card arrival", "login", "other", "not sure", "card or cash", "c++", "c"}


@pytest.mark.parametrize(
    "reply",
    [
        "**Label:** card_arrival",
        "Category: **Card arrival**",
        "## card arrival",
        "- card arrival",
        "```text\ncard_arrival\n```",
        '{"label": "card_arrival"}',
        'The label is "card arrival".',
        "Sure! This ticket belongs under **card arrival**.\n\nLet me know if you need more.",
        "card_arrival\n\nThe customer has no trouble with login, and asks where the card is.",
        "The customer asks where the card is.\n\ncard_arrival",
        "card arrival - the customer is waiting for it",
        "It is not about **login**.\n\n**Answer:**\n`card_arrival`",
    ],
)
def test_the_one_label_that_a_reply_states_is_read(reply):
    assert read_label(reply, KNOWN) == "card arrival"


@pytest.mark.parametrize(
    "reply",
    [
        "**card arrival** or **login**",
        "**card arrival** or login",
        "**card arrival** or something else",
        "**card arrival**, login",
        "card arrival\nlogin",
        "card arrival (or maybe login)",
        "card arrival (but it might be login)",
        "Label: card arrival\nLabel: login",
        "Label: card arrival\n\nIt could also be login.",
        "This is not **card arrival**.",
        "Maybe **card arrival**",
        "**card arrival**?",
        "The card arrival was late",
        '{"label": ["card arrival", "login"]}',
    ],
)
def test_a_hedged_or_denied_label_is_none(reply):
    assert read_label(reply, KNOWN) not in KNOWN


@pytest.mark.parametrize("label", sorted(KNOWN))
def test_a_labels_own_words_are_no_hedge(label):
    assert read_label(f"**Label:** {label}", KNOWN) == label
