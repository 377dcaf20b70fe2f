import pytest

from meta_harness import release
from meta_harness.errors import MetaHarnessError
from meta_harness.release.standby import announced, enlisted
from meta_harness.workspace import Workspace


def test_a_promotion_gives_up_on_a_server_that_never_answers(folder):
    folder.configure(serve={"ready_s": 0.05})
    folder.evaluate("ask")
    workspace = Workspace(folder.root)
    with enlisted(workspace.layout), pytest.raises(MetaHarnessError, match="did not learn ask within"):
        release.promote(workspace, "ask")
    assert release.live(workspace) is None and announced(workspace.layout) is None
    assert release.promote(workspace, "ask").candidate == "ask"
