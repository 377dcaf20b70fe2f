from tests.support.releases import promote


def test_the_live_source_under_another_name_is_no_finalist(folder):
    folder.run_trials("ask")
    promote(folder, "ask")
    folder.write("ask", 'def solve(self, query):\n    return {"label": "billing"}')
    with folder.open() as run:
        released = run.test(["ask"])[0].incumbent
        for name in run.pending():
            run.evaluate(name)
        assert run.results.analysis.rows("from leaderboard")[0]["candidate"] == released != "ask"
        assert run.new_finalist() is None
