from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meta_harness.inputs.corpus.repeats import PREFIX_CHARS, HeldOut
from meta_harness.records import Sample

WORDS = st.lists(st.sampled_from("abcdefghijklmnopqrst"), min_size=1, max_size=20, unique=True)


@settings(max_examples=300, derandomize=True)
@given(
    st.lists(WORDS, min_size=1, max_size=6),
    st.integers(0, 3),
    st.lists(st.sampled_from("abcxyz"), max_size=3),
)
def test_it_agrees_with_comparing_all_pairs(inputs, removed, added):
    held_out = HeldOut(map(" ".join, inputs[1:]))
    for source in inputs:
        terms = [*added, *source[removed:]]
        near = any(
            Fraction(len(set(terms) & set(other)), len({*terms, *other})) >= Fraction(4, 5)
            for other in inputs[1:]
        )
        assert held_out.repeated_by(" ".join(terms)) == near


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.sets(st.integers(0, 44), max_size=12), min_size=3, max_size=8), st.booleans())
def test_it_makes_no_difference_which_side_is_indexed(gaps, has_instruction):
    sets = [set(range(45)) - gap for gap in gaps]
    opening = "solve it and then box the one final answer " * has_instruction
    texts = [opening + " ".join(map(str, sorted(each, reverse=at % 2))) for at, each in enumerate(sets)]
    samples = [Sample(str(at), "main", "train", text, "", None) for at, text in enumerate(texts[:2])]
    held_out = HeldOut([*texts[2:], f"{opening}x", f"{opening}y"])
    kept = held_out.without_repeats(samples)
    assert kept == [sample for sample in samples if not held_out.repeated_by(sample.input)]
    if not has_instruction:
        for sample, own in zip(samples, sets, strict=False):
            assert (sample in kept) == all(5 * len(own & other) < 4 * len(own | other) for other in sets[2:])


@pytest.mark.parametrize(
    ("text", "repeated"),
    [
        ("FIND  $x$, if x+1=23", True),
        ("d c b a", True),
        ("c b a", False),
        ("求函数的最小值。", True),
        ("求圆的面积", False),
        ("? !", True),
        ("...", False),
    ],
)
def test_what_counts_as_a_repeat(text, repeated):
    held_out = HeldOut(["Find x if x + 1 = 23.", "a b c d e", "求函数的最小值", "?!"])
    assert held_out.repeated_by(text) == repeated


@pytest.mark.parametrize("form", ["{0} {1}", "{1} {0}", "{0} {1} {0}"])
@pytest.mark.parametrize("others", [0, 20])
def test_an_instruction_that_inputs_share_is_not_compared(form, others):
    instruction = " ".join(f"rule{n}" for n in range(60))
    problems = [f"q{n} asks for x{n}" for n in range(6)]
    unrelated = [f"other{n} input{n}" for n in range(others)]
    held_out = HeldOut([form.format(instruction, problem) for problem in problems] + unrelated)
    assert not held_out.repeated_by(form.format(instruction, "a different problem"))
    assert held_out.repeated_by(form.format(instruction, problems[0]))
    assert held_out.repeated_by(problems[0])


def test_the_parts_of_one_problem_keep_their_shared_start():
    start = " ".join(f"given{n}" for n in range(60))
    held_out = HeldOut([f"{start} part {n}" for n in range(3)] + [f"other{n}" for n in range(9)])
    assert held_out.repeated_by(f"{start} one more part")


def test_the_same_long_start_is_enough():
    start = "word " * (PREFIX_CHARS // 5)
    assert HeldOut([f"{start} one ending"]).repeated_by(f"{start.upper()} quite another")
    assert not HeldOut([f"{start} one ending"]).repeated_by(f"{start[10:]} quite another")
