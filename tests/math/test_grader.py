import asyncio
import os
import signal

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meta_harness.domains.math import grader as module
from meta_harness.domains.math import notation, worker
from meta_harness.domains.math.grader import Grader
from meta_harness.errors import UnscoredError


@pytest.fixture(scope="module")
def grader():
    return Grader(cpu_s=1.5)


PLAIN = [
    ("18", r"\$18.00"),
    ("18", "18 dollars"),
    ("18", "18 months"),
    (r"4 \text{ p.m.}", "4"),
    ("18", r"x = 18 \text{ eggs}"),
    (r"18 \text{ km}", "18 kilometres"),
    ("18", r"18, x = 18 \text{ eggs}"),
    (r"90 \text{ minutes}", "1.5 hours"),
    (r"2 \text{ m}^2", r"20000 \text{ square centimeters}"),
    ("2125", "2,125"),
    ("1,000", "1 000"),
    ("100,200", "200, 100"),
    ("(1,000, 2,500)", "(1000, 2500)"),
    (r"\frac{3}{4}", "0.75"),
    (r"90^\circ", "90°"),
    ("-1, 1", r"\pm 1"),
    ("1, 2", r"x \in \{2, 1\}"),
    ("(3, 2)", "x = 3, y = 2"),
    ("(1,2), (3,4)", r"\left(3, 4\right) \text{ and } (1, 2)"),
]
SYMBOLIC = [
    (r"\frac{1}{3}", "0.333333"),
    (r"\frac{1}{2}", r"\frac12"),
    (r"\frac{3}{2}", "1 1/2"),
    (r"2\sqrt{2}", "sqrt(8)"),
    (r"2\pi", "2π"),
    ("f(n) = n^2 - 1", "(n - 1)(n + 1)"),
    ("y = 2x + 1", "2x - y + 1 = 0"),
    (r"[1, \infty)", r"x \ge 1"),
    (r"k \geqslant 2", r"2 \le k"),
    ("(1,100]", r"1 < x \le 100"),
    (r"\frac{1}{\sqrt{2}}", r"\sqrt{1/2}"),
    (r"\frac{2}{7} \sqrt{53}", r"0.28571429 \sqrt{53}"),
    ("R - r", "-r + R"),
    ("B", "b"),
    (r"\{x \mid x > 1\}", r"\{y : 1 < y\}"),
    (r"\{x | x \geq 1\}", r"\left\{ x \in \mathbb{R} \,\middle|\, x \ge 1 \right\}"),
    (r"(1, 3]", r"\{x \mid x > 1 \text{ and } x \le 3\}"),
    (r"\{x \mid -1 < x < 1\}", r"|x| < 1"),
    (r"\{x \mid x < 0 \text{ or } x > 1\}", r"(-\infty, 0) \cup (1, \infty)"),
    (r"(-\infty, 0) \cup \{1\}", r"\{a \mid a = 1 \text{ or } a < 0\}"),
    (r"(-\infty, 0) \cup [1, \infty)", r"x \ge 1 \text{ or } x < 0"),
    (r"\{2k + 1 \mid k \in \mathbb{Z}\}", r"\{1 + 2n : n \in \mathbb Z\}"),
    (r"\{x \mid x = k\pi, k \in \mathbb{Z}\}", r"\{t \mid t = \pi n, n \in \mathbb{Z}\}"),
    (r"\{(x, y) \mid x + y = 1\}", r"\{(a, b) : b = 1 - a\}"),
    (r"8\%", "0.08"),
    ("8", "8%"),
    (r"8\%", "8"),
    (r"\text{even}", "even"),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1 \\ \frac{4}{2} \end{pmatrix}"),
]
DIFFERENT = [
    ("18", "17, 18"),
    ("18", "17 or 18"),
    ("18", "17 18"),
    ("35", "17 18"),
    ("18", r"\{17, 18\}"),
    ("18", r"\pm 18"),
    ("18", "x = 17, x = 18"),
    ("18", "17 = 18"),
    ("18", "x = 17 = 18"),
    ("18", "18 million"),
    ("3", "3 fifths"),
    ("3", r"3 \text{ hundredths}"),
    ("52_8", "52_{6}"),
    (r"4 \text{ p.m.}", r"4 \text{ a.m.}"),
    (r"4 \text{ p.m.}", "4 AM"),
    ("18", r"18 \text{ maybe } 19 \text{ cm}"),
    ("18", "18 } 19"),
    ("1, 2", "1"),
    ("(2, 3)", "(3, 2)"),
    ("(2, 3)", "[2, 3]"),
    ("(2,500)", "2500"),
    ("1100", "[1,100]"),
    ("x = 1, y = 2", "x = 2, y = 1"),
    ("f(x) = x", "g(x) = x + 1"),
    ("2", "2 m + 0"),
    ("2 m", "2"),
    ("2^{-100}", "2^{-101}"),
    ("2^{1009}", "2^{1009} + 1"),
    ("0", "0.0000001"),
    (r"\sqrt{2}", "1.41"),
    ("1", "1/0"),
    (r"18 \text{ km}", "18 cm"),
    (r"18 \text{ km}", "18 m"),
    ("18 hours", r"18 \text{ kg}"),
    (r"18 \text{ cm}^2", r"18 \text{ cm}^3"),
    ("2R", "2r"),
    ("R - r", "r - R"),
    ("R - r", "0"),
    ("0", "not 0"),
    ("0", "maybe 0"),
    (r"\{x \mid x > 1\}", r"\{x \mid x \ge 1\}"),
    (r"\{x \mid x > 1\}", r"\{x \in \mathbb{Z} \mid x > 1\}"),
    (r"\{x \mid x > 1\}", "1"),
    (r"\{x \mid x > 1\}", r"x > 1 \text{ or } x > 2"),
    (r"\{x \mid x < 0 \text{ or } x > 1\}", r"\{x \mid x < 0 \text{ and } x > 1\}"),
    (r"\{2k \mid k \in \mathbb{Z}\}", r"\{2k \mid k \in \mathbb{N}\}"),
    (r"\{(x, y) \mid x < y\}", r"\{(y, x) \mid x < y\}"),
]


@pytest.mark.parametrize(("reference", "answer"), PLAIN)
async def test_plain_cases_need_no_worker(grader, reference, answer, monkeypatch):
    assert await grader.compare(reference, f"{answer}, 7, 8, 9") == "no"
    monkeypatch.setattr(module, "Worker", None)
    assert Grader().is_readable(reference)
    assert await Grader().compare(reference, answer) == "yes"


@pytest.mark.parametrize(("reference", "answer"), SYMBOLIC)
async def test_equivalent_forms_are_right(grader, reference, answer):
    assert grader.is_readable(reference)
    assert await grader.compare(reference, answer) == "yes"


@pytest.mark.parametrize(("reference", "answer"), DIFFERENT)
async def test_other_values_and_lists_of_guesses_are_wrong(grader, reference, answer):
    assert await grader.compare(reference, answer) == "no"


@pytest.mark.parametrize("reference", ["", "$$", r"\frac{1}{", "t(0,4]"])
def test_an_unreadable_reference_is_known(grader, reference):
    assert not grader.is_readable(reference)


@pytest.mark.parametrize("answer", ["9^{9^{9^{9}}}", "(" * 400 + "2" + ")" * 400, "1" * 10**6], ids=len)
async def test_a_costly_answer_is_wrong_and_the_next_is_graded(grader, answer):
    assert await grader.compare("1", answer) in ("no", "too_costly")
    assert await grader.compare(str(len(answer)), f"{len(answer) - 1} + 1") == "yes"


async def test_code_in_an_answer_is_not_run(grader, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for answer in (code, rf"\text{{{code}}}", rf"\operatorname{{{code}}}(1)", f"f({code})"):
        assert await grader.compare("1", answer) != "yes"
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="runs no code"):
        worker._only_atoms(eval, code)


async def test_a_starved_worker_is_waited_for(grader):
    assert await grader.compare("7", "3 + 4") == "yes"
    (serving,) = psutil.Process(grader._worker.process.pid).children()
    serving.suspend()
    verdict = asyncio.ensure_future(grader.compare("8", "4 + 4"))
    await asyncio.sleep(0.2)
    serving.resume()
    assert await verdict == "yes"


async def test_a_lost_worker_leaves_the_sample_unscored(grader):
    assert await grader.compare("7", "2 + 5") == "yes"
    os.killpg(grader._worker.process.pid, signal.SIGKILL)
    with pytest.raises(UnscoredError, match="math grader failed"):
        await grader.compare("9", "4 + 5")
    assert await grader.compare("9", "4 + 5") == "yes"


@given(st.lists(st.fractions(max_denominator=50), min_size=1, max_size=5), st.randoms())
def test_a_list_matches_in_any_order_and_never_with_one_more(numbers, rng):
    reference, answer = (", ".join(map(str, each)) for each in (numbers, rng.sample(numbers, len(numbers))))
    assert notation.equivalent(reference, answer, None)
    assert not notation.equivalent(reference, f"{answer}, 1/51", None)


@given(st.lists(st.sampled_from([*"{}()[],=.$ 019/-^x\\", r"\pm", r"\frac", r"\text{", "٣"]), max_size=30))
def test_any_text_can_be_compared(pieces):
    text = notation.tidy("".join(pieces))
    assert notation.equivalent(text, text, lambda *_: False)
