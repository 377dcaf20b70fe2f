"""Whole replies, as chat models write them. All are model-written."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meta_harness.domains.math.data import given_answer, read_cell
from meta_harness.domains.math.grader import Grader
from meta_harness.harness.answers import json_values, stated_text, stated_value
from meta_harness.harness.math_solver import final_answer

RIGHT = [
    "So the total is **41**.",
    "So the total is 41.",
    "**41**",
    "**Final Answer:** 41",
    "**Final Answer**: $41$",
    "**Final Answer: 41**",
    "**Final Answer:**\n\n41",
    "## Final Answer\n\n**41 apples**",
    "### ✅ Final Answer:\n$$\n41\n$$",
    "Answer:\n```\n41\n```",
    "The answer is `41`.",
    "The answer is *41*. Let me know if you have any other questions!",
    "The answer is 41, because 20 + 21 = 41.",
    "The answer is 41, not 42.",
    "The answer is 41 (20 red and 21 blue).",
    "Final Answer: The final answer is $41$. I hope it is correct.",
    "**Answer:** After 3 days, Janet has **$41** left.",
    "**Answer:** Janet makes $41 every day at the farmers' market.",
    "#### Step 1\nApril: **20**\n\n#### Step 2\nMay: **21**\n\nIn all she sold **41** clips.\n\nEnjoy!",
    "She has **41** apples.\n\nHere's why:\n- 20 are red\n- 21 are green",
    "Therefore, she has 20 + 21 = **41** apples.",
    "If she is 20 now, in 21 years she will be 20 + 21 = 41 years old.",
    "Therefore, after 3 days, the total is 41.",
    "The number of students who do not play is **41**.",
    "Since n = 3 or n = 4, the sum is **41**.",
    "Thus, the value of $x$ is \\(41\\).",
    "The answer is 40. Wait, I made a mistake. The answer is 41.",
    "The answer is an integer. Adding up gives **41**.",
    "First \\boxed{20}, then \\boxed{21}.\n\n**Final answer:** \\boxed{41}",
    "\\[\n\\boxed{41}\n\\]\n\n**Final answer:** 41 apples",
    "So \\boxed{41}, that is \\boxed{41 \\text{ apples}}.",
    "\\boxed{\\textbf{41}}",
    "\\boxed{**41**}",
    "20 + 21 = 41\n#### 41",
    "所以答案是 **41**。",
]
WRONG = [
    "**41** or **42**",
    "**42** or **41**",
    "**41** or 42",
    "It is 42 or **41**.",
    "The total is **41** apples (or 42 if we count hers).",
    "The answer is **41** or more.",
    "The answer is **41** or forty-two.",
    "The answer is **41** and **42**.",
    "The answer is **41**, 42.",
    "The answer is **41**/42.",
    "The total is between **41** and 45.",
    "The total is **41** to 45.",
    "The answer is at least **41**.",
    "It is more than **41**.",
    "The answer is not **41**.",
    "The answer is **41** million.",
    "The answer is -**41**.",
    "I don't think the answer is 41.",
    "Maybe **41**.",
    "Is it **41**?",
    "41 is wrong",
    "41 maybe",
    "Answer: 42\nAnswer: 41",
    "**42**\n\n**41**",
    "Answer:\n- 41\n- 42",
    "It is **42**. Or it is **41**.",
    "It is **42**. It is **41**.",
    "The answer is 41. It could also be 42.",
    "The answer is **41**.\n\nIf you meant pairs instead, it would be **82**.",
    "\\boxed{41} or \\boxed{42}",
    "\\boxed{42} or \\boxed{41}",
    "\\boxed{41} or 42",
    "42 or $\\boxed{41}$",
    "\\boxed{41}\n\nFinal answer: 42",
    "It is not \\boxed{41}.",
    "She had **41** apples and ate one, so she has **40**.",
    "First she has 41",
    "$" + "\\text{a}" * 60 + " with no end",
    "It is 20 + 22 = 42 or 20 + 21 = 41.",
]


@pytest.fixture(scope="module")
def grader():
    return Grader()


async def verdicts(grader, reference, reply):
    """For a harness that returns the reply whole, and for one that reads it with the toolkit."""
    answers = [given_answer(reply), given_answer(final_answer(reply))]
    return [bool(answer) and await grader.compare(reference, answer) == "yes" for answer in answers]


@pytest.mark.parametrize("reply", RIGHT)
async def test_one_clear_answer_is_right_and_only_for_its_value(grader, reply):
    assert await verdicts(grader, "41", reply) == [True, True]
    for other in ("3", "20", "21", "40", "42"):
        assert await verdicts(grader, other, reply) == [False, False]


@pytest.mark.parametrize("reply", WRONG)
async def test_a_hedged_denied_or_multiple_answer_is_wrong(grader, reply):
    assert await verdicts(grader, "41", reply) == [False, False]


@pytest.mark.parametrize(
    ("reference", "reply"),
    [
        ("1, 2", "So $x = \\boxed{1}$ or $x = \\boxed{2}$."),
        ("1, 2", "The solutions are **x = 1** and **x = 2**."),
        ("1, 2", "**Answer:**\n- $x = 1$\n- $x = 2$"),
        ("f(n) = n", "**Answer:** $f(n) = n$ for all $n \\ge 1$."),
        ("\\frac{1}{2}", "The probability is **1/2** (or 0.5)."),
        ("\\frac{1}{\\sqrt{2}}", "\\sqrt{1/2}"),
        ("2abc", "The answer is 2 abc"),
        ("\\text{even}", "The answer is **even**."),
        ("(3, 2)", "The only pair is **(3, 2)**."),
        ("-5", "Answer:\n-5"),
        ("-\\frac{1}{2}", "Answer:\n- \\frac{1}{2}"),
        ("120", "The answer is 5!"),
        ("5", "The answer is **5**!"),
        ("|x|", "The answer is $|x|$."),
    ],
)
async def test_answers_other_than_one_number(grader, reference, reply):
    assert (await verdicts(grader, reference, reply))[0]
    assert final_answer(reply) in ("", given_answer(reply))


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        ("So \\boxed{41}. Check: \\boxed{ 41 }.", "41"),
        ("So \\boxed{\\frac12}, that is \\boxed{\\dfrac{1}{2}} or \\boxed{0.5}.", "\\frac12"),
        ("So \\boxed{x = 41}, and the answer is \\boxed{41}.", "x = 41"),
        ("\\boxed{x = 1} and \\boxed{y = 1}", "x = 1, y = 1"),
        ("Add them.\n\n**Final Answer:**\n41", "41"),
        ("The answer is 41. We now prove that it is so.", "41"),
    ],
)
def test_a_reference_holds_each_value_once(cell, answer):
    assert read_cell(cell).answer == answer


PIECES = [*'*_`$\n .,:()[]{}"-41x', "**", "```", " or ", "Answer:", "Final answer", "\\boxed{", "\\[", " is "]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_reply_can_be_read(reply):
    assert set(stated_value(reply) or "") <= set(reply + ", ")
    assert stated_text(reply, str.strip, ["x"]) in ("x", None)
    assert all(isinstance(value, dict | list) for value in json_values(reply))
