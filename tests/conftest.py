import gc
import os

import pytest
from hypothesis import settings

gc.set_threshold(50_000)  # As the command does.
# NumPy's threads spin while they wait for each other, which is most of the time when every core has a test.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

pytest_plugins = [
    "tests.support.browser",
    "tests.support.classifiers",
    "tests.support.small_context",
    "tests.support.gateways",
    "tests.support.embeddings",
    "tests.support.workspaces",
    "tests.support.apps",
    "tests.support.proposals",
    "tests.support.releases",
    "tests.support.sessions",
    "tests.support.environments",
    "tests.support.harbor",
    "tests.support.sandboxes",
    "tests.support.terminal",
    "tests.support.prefect",
    "tests.support.s3",
]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# No test, and nothing that a test starts, may see a real key or a real Prefect server.
for name in list(os.environ):
    if name.startswith(("ANTHROPIC_", "OPENAI_", "PREFECT_")):
        del os.environ[name]


def pytest_collection_modifyitems(items):
    """Terminal tests wait a lot. Coming first, they keep to one worker while the others use the cores."""
    items.sort(key=lambda item: not item.nodeid.startswith("tests/terminal/"))


def pytest_collection_finish():
    gc.freeze()  # The imported libraries stay to the end, so no collection need visit them.


@pytest.fixture(scope="session")
def missing():
    """Call with a reason when something that a test needs is absent: a skip, but a failure in CI."""
    return pytest.fail if os.environ.get("CI") else pytest.skip
