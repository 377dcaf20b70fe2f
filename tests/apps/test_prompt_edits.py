"""The `rules` proposer finds an app's prompt, and adds to it without breaking its file or its template."""

import json
import string
import textwrap
import tomllib

import jinja2
import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from meta_harness.core.config.task import AppConfig
from meta_harness.proposer.rules.prompts import find_prompts
from meta_harness.proposer.rules.template import squeezed
from meta_harness.records import Tree

APP = AppConfig(entry="bot:run", editable=("*",))
INPUTS = ("My parcel is late", "Wrong password again", "An invoice is missing")
TASK = "You route the tickets of a small shop."


def run_python(source, text):
    names = {"textwrap": textwrap}
    exec(source, names)
    return names["prompt"](text)


def fill(template, text):
    return template.format(shop="Acme", text=text)


FORMS = {
    "format": (
        "p.txt",
        f'{TASK} It is {{shop}}.\nSay {{{{"team": "x"}}}}.\n\nTicket:\n{{text}}\nTeam:',
        fill,
    ),
    "windows": ("p.md", f"{TASK}\r\n\r\nTicket: {{text}}\r\n", fill),
    "replace": (
        "p.txt",
        f'{TASK} Say {{"team": "x"}}.\nTicket: {{text}}',
        lambda source, text: source.replace("{text}", text),
    ),
    "jinja": (
        "p.j2",
        f"{TASK}\n{{% for each in texts %}}\nTicket: {{{{ each }}}}\n{{% endfor %}}",
        lambda source, text: jinja2.Template(source).render(texts=[text]),
    ),
    "dollar": (
        "p.txt",
        f"{TASK}\nShop: $shop\nTicket: $text",
        lambda source, text: string.Template(source).substitute(shop="Acme", text=text),
    ),
    "percent": ("p.txt", f"{TASK}\nTicket: %(text)s", lambda source, text: source % {"text": text}),
    "yaml": (
        "p.yaml",
        f"# Prompts\nroute:\n  system: |\n    {TASK}\n\n    Ticket: {{text}}\n\n  tokens: 5\n",
        lambda source, text: fill(yaml.safe_load(source)["route"]["system"], text),
    ),
    "json": (
        "p.json",
        json.dumps({"name": "route", "system": f"{TASK}\nTicket: {{text}}"}),
        lambda source, text: fill(json.loads(source)["system"], text),
    ),
    "toml": (
        "p.toml",
        f"# It's ours\nsystem = '''\n{TASK}\nTicket: {{text}}'''\n",
        lambda source, text: fill(tomllib.loads(source)["system"], text),
    ),
    "f-string": (
        "p.py",
        f'def prompt(text):\n    é = 1; return (f"{TASK}\\n"\n        f"Ticket: {{text.strip()!s}}")\n',
        run_python,
    ),
    "indented": (
        "p.py",
        f'def prompt(text):\n    return textwrap.dedent("""\n        {TASK}\n        Ticket: {{}}\n'
        '    """).format(text)\n',
        run_python,
    ),
}


def prompts_of(files, messages):
    steps = [{"trial_id": n, "input": message, "detail": "{}"} for n, message in enumerate(messages)]
    return find_prompts(APP, Tree().changed({path: text.encode() for path, text in files.items()}), steps, [])


@pytest.mark.parametrize("form", FORMS)
def test_any_text_reaches_the_model_before_the_input(form):
    path, source, render = FORMS[form]
    [prompt] = prompts_of(
        {path: source, "notes.txt": "Tickets of a small shop, and how we route them."},
        [render(source, text) for text in INPUTS],
    )

    @settings(max_examples=6 if path.endswith(".py") else 40, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.sampled_from([*"{}$%#\\\"'`: é", "{name}", "$name", "%s", '"""', "\n-"]), max_size=8))
    def check(pieces):
        text = f'Add {"".join(pieces)} and {{"a": "$5, 3%"}}'
        assume("{}" not in text or form != "indented")
        edited = prompt.file_with(prompt.template.with_paragraph(prompt.template.escaped(text)))
        sent = "".join(render(edited, "NEW").split())
        assert sent.index("shop") < sent.index("".join(text.split())) < sent.index("Ticket:NEW")
        assert form != "dollar" or sent.endswith("Shop:AcmeTicket:NEW")
        assert edited.count("\r\n") == (edited.count("\n") if form == "windows" else 0)
        assert form != "indented" or render(edited, "NEW").startswith(f"\n{TASK}\n\nAdd")

    check()


def test_a_sign_is_left_out_where_nothing_shows_how_to_escape_it():
    [prompt] = prompts_of({"p.txt": f"{TASK}\n"}, [f"{TASK}\n"] * 3)
    assert [prompt.template.escaped(text) for text in ("a {b}", "$5", "3%", "plain")] == [None] * 3 + [
        "plain"
    ]
    assert prompt.template.with_paragraph("More.") == f"{TASK}\n\nMore.\n"


def test_a_template_literal_is_edited_and_a_retrieved_document_is_not():
    articles = [f"Article {n} says what to do about case number {n}." for n in range(3)]
    source = f"// a ` in a comment\nconst prompt = (text) => `{TASK}\nTicket: ${{text}}`;\n"
    sent = [f"{TASK}\nTicket: {text}\n{article}" for text, article in zip(INPUTS, articles, strict=True)]
    [prompt] = prompts_of({"run.js": source, "help.txt": "\n".join(articles)}, sent)
    edited = prompt.file_with(prompt.template.with_paragraph(prompt.template.escaped("`${x}` $5")))
    assert squeezed(edited).endswith(rf"{TASK} \`\${{x}}\` $5 Ticket: ${{text}}`;")
