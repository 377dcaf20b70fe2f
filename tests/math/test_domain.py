import json
import re

import psutil
import pytest

from meta_harness.core.config.task import ReadingConfig
from meta_harness.domains.math.data import as_text, read_cell
from meta_harness.errors import InputError
from meta_harness.harness.math_solver import final_answer
from meta_harness.inputs.datasets.split import Sizes
from meta_harness.proposer import iteration
from meta_harness.proposer.instructions import render
from meta_harness.scaffold import create_workspace
from meta_harness.workspace import Workspace

SEARCH = {
    "What is the area of this triangle?": 6,
    "In how many ways can three sit?": 6,
    "Which prime follows five?": 7,
    "Add four to four apples.": 8,
}
TRAIN = [
    "Some triangle has legs 5, 12: give its hypotenuse.",
    "Count ways of choosing two among many.",
    "Name an even prime number.",
    "Add up all pears with apples here.",
    "which PRIME follows five",
    "A sealed problem about cats, dogs and mice!",
]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def worked(question, answer):
    return {"question": question, "answer": f"So 1+1=<<1+1=2>>2.\n#### {answer}"}


@pytest.fixture
def problems(folder):
    write(folder.root / "train.jsonl", [worked(question, 2) for question in TRAIN])
    write(folder.root / "search.jsonl", [worked(*row) for row in SEARCH.items()])
    write(folder.root / "test.jsonl", [worked("A sealed problem about cats, dogs and mice.", 3)])
    folder.settings["task"] = {"domain": "math", **{s: f"{s}.jsonl" for s in ("train", "search", "test")}}
    folder.settings["search"] = {}
    folder.configure(model={"max_tokens": 40}, proposer={"kind": "rules"})
    return folder


@pytest.mark.parametrize(
    ("cell", "answer", "solution"),
    [
        ("It is 9*2=<<9*2=18>>18.\n#### 1,800", "1800", "It is 9*2=18."),
        (r"So $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}", r"So $\boxed{\frac{1}{2}}$."),
        (r"\boxed{1} or \boxed{\{2\}}", r"1, \{2\}", r"\boxed{1} or \boxed{\{2\}}"),
        ('["$2n$", "3"]', "$2n$, 3", ""),
        ("[1, 2]", "[1, 2]", ""),
        ("007", "007", ""),
        ("We show that it is never so.", "", "We show that it is never so."),
    ],
)
def test_cells_as_people_have_them(cell, answer, solution):
    assert read_cell(cell) == (answer, solution)
    assert read_cell(as_text(read_cell(cell))).answer == answer


@pytest.mark.parametrize(
    ("reply", "answer"),
    [(r"\boxed{1}, no: \boxed{2}", "2"), (r"\boxed{1", ""), ("The answer is **7**", "7"), ("3 + 4 = 7", "")],
)
def test_the_final_answer_of_a_reply(reply, answer):
    assert final_answer(reply) == answer


def test_init_keeps_solutions_and_subfields(tmp_path):
    rows = [
        {
            "question": f"q{n} r{n}",
            "solution": [f"s{n}", "other"],
            "final_answer": [f"${n}$"],
            "subfield": f"f{n}",
        }
        for n in range(20)
    ]
    write(tmp_path / "all.jsonl", rows)
    files = {"train": tmp_path / "all.jsonl"}
    created = create_workspace(tmp_path / "w", files, ReadingConfig(), Sizes(), domain="math")
    assert created.rows == {"train": 11, "search": 4, "test": 5}
    workspace = Workspace(created.root)
    splits = workspace.load()[0].datasets["main"].splits
    assert all(sample.target == f"${sample.input.split('r')[1]}$" for sample in splits["test"])
    for sample in splits["train"]:
        n = sample.input.split("r")[1]
        assert sample.target == f"s{n}\nThe answer is \\boxed{{${n}$}}."
        assert workspace.domain._metadata[sample.sample_id] == {"subfield": f"f{n}"}


def test_copies_reach_neither_learn_nor_the_corpus(problems):
    body = """
    def solve(self, query):
        found = self.corpus.search("prime sealed", 10)
        return {"answer": repr([len(self.examples), [(d.label, d.metadata["solution"][:9]) for d in found]])}
    """
    problems.evaluate("peek", body)
    assert problems.sql("select distinct prediction from trials") == [("[4, [('2', 'So 1+1=2.')]]",)]


def test_a_sample_without_a_readable_answer_is_left_out(problems):
    rows = [worked("One?", 1), {"question": "Prove it.", "answer": "We show that it is never so."}]
    write(problems.root / "search.jsonl", rows)
    dataset = Workspace(problems.root).load()[0].datasets["main"]
    assert [sample.input for sample in dataset.splits["search"]] == ["One?"]
    assert any("left out 1 whose final answer" in note for note in dataset.notes)
    write(problems.root / "search.jsonl", rows[1:])
    with pytest.raises(InputError, match="no final answer that can be read"):
        Workspace(problems.root).load()


def test_only_an_answer_is_valid_and_repeats_are_averaged(problems, model):
    replies = iter(["8", r"\boxed{7} \boxed{8}"])
    model.reply = lambda prompt: next(replies)
    problems.configure(search={"repeats": 2})
    body = """
    def solve(self, query):
        wrong = {"What": {"label": "6"}, "In": {"answer": [6]}, "Which": "7"}
        return wrong.get(query.split()[0]) or {"answer": self.model(query)}
    """
    assert problems.evaluate("shapes", body)["score"] == 1 / 8
    assert problems.sql("select cause, sum(n) from failure_groups group by 1 order by 1") == [
        ("invalid_output", 6),
        ("wrong_answer", 1),
    ]


def test_a_small_number_is_graded_by_its_value_and_the_grader_ends_with_the_run(problems):
    write(problems.root / "search.jsonl", [worked("How small?", "10^{-7}")])
    before = set(psutil.Process().children())
    assert problems.evaluate("tiny", "def solve(self, query):\n    return {'answer': 1e-7}")["score"] == 1
    assert not [
        each for each in set(psutil.Process().children()) - before if "math.worker" in str(each.cmdline())
    ]


def reply(prompt):
    """Retrieval helps with the triangle and hurts with the prime. The rest never state an answer."""
    problem, shown = re.findall("Problem: (.*)", prompt)[-1], prompt.count("Problem:") > 1
    if "triangle" in problem:
        return rf"\boxed{{{6 if shown else 1}}}"
    if "prime" in problem:
        return rf"\boxed{{{1 if shown else 7}}}"
    return "It makes 8 and" if "apples" in problem else "6 and on " * 200


def test_seeds_failure_groups_and_rules(problems, model):
    model.reply = reply
    with problems.open() as run:
        for seed in run.results.register_seeds():
            run.loop.wait(run.evaluator.evaluate(seed))
        proposed = run.loop.wait(iteration.propose(run.evaluator, run.analyze(), 1, 1))
        instructions = render(run.results.task.config, problems.root, run.results.task.domain)
    groups = [
        ("cut_off", "route combinatorics, retrieval changed nothing"),
        ("no_answer", "route general, retrieval changed nothing"),
        ("wrong_answer", "route number_theory, retrieval hurt"),
    ]
    query = "select cause, signature from {} where candidate = 'router' order by 1"
    assert problems.sql(query.format("failure_groups")) == groups
    assert problems.sql(query.format(f"'{problems.root}/view/parquet/failure_groups/*.parquet'")) == groups
    assert problems.sql("select route from math_routes where candidate = 'router' and helped = 1") == [
        ("geometry",)
    ]
    assert 'no_answer "retrieval unused"' in (problems.root / "view/summary.md").read_text()
    assert sorted(proposed.candidates) == ["conclude_1", "guess_1"]
    assert any("Solution: So 1+1=2. The answer is \\boxed{2}." in prompt for prompt in model.prompts)
    assert "class MathSolver" in instructions


def test_a_corpus_file_is_shaped_and_decontaminated(problems):
    solution = r"Two is even. $\boxed{2}$"
    write(problems.root / "corpus.jsonl", [{"problem": each, "solution": solution} for each in TRAIN])
    problems.configure(corpus={"files": ["corpus.jsonl"], "text": "problem", "label": "solution"})
    body = """
    def solve(self, query):
        (found,) = self.corpus.search("prime sealed", 10)
        return {"answer": f"{found.label}|{found.metadata['solution'][:11]}"}
    """
    problems.evaluate("peek", body)
    assert problems.sql("select distinct prediction from trials") == [("2|Two is even",)]
