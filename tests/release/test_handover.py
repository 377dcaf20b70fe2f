import pytest

from meta_harness import release
from meta_harness.errors import MetaHarnessError
from meta_harness.release.handover import pending_promotion, registered_server
from meta_harness.workspace import Workspace


def test_a_promotion_gives_up_on_a_server_that_never_answers(folder):
    folder.configure(serve={"ready_s": 0.05})
    folder.run_trials("ask")
    workspace = Workspace(folder.root)
    with (
        registered_server(workspace.layout),
        pytest.raises(MetaHarnessError, match="did not learn ask within"),
    ):
        release.promote(workspace, "ask")
    assert release.live(workspace) is None and pending_promotion(workspace.layout) is None
    assert release.promote(workspace, "ask").candidate == "ask"
