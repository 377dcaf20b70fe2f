"""What is done once for an app's SDK before its trials are forked, and what must stay untouched."""

import sys

from tests.support.apps import TRIAGE, AppFolder

APP = """
import logging
import ssl
import sys

import certifi
import openai

logging.basicConfig(level=logging.INFO)
client = openai.AsyncOpenAI()


async def classify(text):
    print("warm" if "openai.resources.chat" in sys.modules else "cold")
    assert ssl.create_default_context(cafile=certifi.where()).get_ca_certs()
    try:
        ssl.create_default_context(cafile="absent.pem")
    except FileNotFoundError:
        messages = [{"role": "user", "content": text}]
        reply = await client.chat.completions.create(model="scripted", messages=messages)
        return reply.choices[0].message.content
"""
OWN_SDK = """
made = []


def OpenAI(**options):
    made.append(options)
"""


def test_an_sdk_is_warmed_with_no_call_to_the_model_and_no_line_in_the_log(tmp_path, model):
    app = AppFolder(tmp_path, model.url, {"bot/triage.py": APP}, search=2)
    app.configure(app={"python": sys.executable})
    assert app.baseline()["score"] == 1
    assert len(model.requests) == len(app.sql("from steps where kind = 'model'")) == 2
    assert app.sql("select trim(output, chr(10)) from steps where kind = 'stdout'") == [("warm",)] * 2
    assert len(app.sql("from steps where kind = 'stderr' and output like '%HTTP Request%'")) == 2


def test_warming_runs_none_of_the_apps_code(app):
    checking = TRIAGE.replace("    return", "    assert not openai.made\n    return")
    app.edit({"openai.py": OWN_SDK, "bot/triage.py": f"import openai\n{checking}"})
    assert app.baseline()["score"] == 1
