"""The manual's links resolve, and the architecture page names only code that exists."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def definitions(nodes, prefix=""):
    for node in nodes:
        match node:
            case ast.ClassDef(name=name):
                yield prefix + name
                yield from definitions(node.body, f"{prefix}{name}.")
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                yield prefix + name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


def test_the_architecture_page_names_real_code():
    """It writes code as `PATH` or `PATH:NAME`."""
    text = prose(ROOT / "docs/architecture.md")
    named = re.findall(r"`([\w./]+(?:/|\.py|\.sql|\.toml|\.md))(?::([\w.]+))?`", text)
    assert len(named) > 30
    missing = []
    for path, name in named:
        file = next(
            (base / path for base in (ROOT / "src/meta_harness", ROOT) if (base / path).exists()), None
        )
        if file is None or (
            name and name not in definitions(ast.parse(file.read_text(encoding="utf-8")).body)
        ):
            missing.append(f"{path}:{name}")
    assert not missing


def test_the_architecture_page_has_the_layers_that_are_enforced():
    [contract] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    rows = re.findall(r"^\| (`.*?) \|", prose(ROOT / "docs/architecture.md"), flags=re.M)
    assert [set(re.findall(r"`(\w+)", row)) for row in rows] == [
        set(re.findall(r"\w+", layer)) for layer in contract["layers"]
    ]
