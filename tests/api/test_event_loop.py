import asyncio
import gc

import pytest

from meta_harness.core.event_loop import run_sync


def test_a_signal_that_meets_a_task_nobody_awaits_logs_no_traceback(caplog):
    async def interrupted():
        raise KeyboardInterrupt

    async def work(tasks):
        tasks.append(asyncio.create_task(interrupted()))
        await asyncio.sleep(60)

    with pytest.raises(KeyboardInterrupt):
        run_sync(work([]))
    gc.collect()
    assert not caplog.records
