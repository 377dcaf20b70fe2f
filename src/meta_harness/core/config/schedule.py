"""The `[schedule]` table."""

from datetime import datetime
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from meta_harness.core.config.section import Section


def _cron(expression: str) -> str:
    from cronsim import CronSim, CronSimError

    advice = 'give five cron fields, as in "0 2 * * *", or "" for no schedule'
    if expression:
        if len(expression.split()) != 5:
            raise ValueError(advice)
        try:
            CronSim(expression, datetime.now())
        except CronSimError as error:
            raise ValueError(f"{error}; {advice}") from None
    return expression


def _timezone(name: str) -> str:
    from zoneinfo import ZoneInfo

    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError('name an IANA time zone, such as "Europe/Paris"') from None
    return name


Cron = Annotated[str, AfterValidator(_cron)]


class ScheduleConfig(Section):
    """What `up`, or a Prefect worker, runs by itself. Each run has the whole `[budget]`."""

    search: Cron = "0 2 * * *"
    """When the nightly search starts, in cron's five fields. An empty text turns a schedule off."""
    regression: Cron = "0 6 * * *"
    """When the live release is checked for a drop in its score."""
    compaction: Cron = "0 7 * * *"
    """When small Parquet files are merged."""
    timezone: Annotated[str, AfterValidator(_timezone)] = "UTC"
    """The IANA time zone of the three schedules."""
    more: int = Field(default=3, ge=0)
    """Iterations that each nightly search adds."""
    test: bool = False
    """After a nightly search that has a new leader, run the sealed test on it."""
    promote: bool = False
    """Release that leader if the sealed test finds it better. Needs `test`."""

    @model_validator(mode="after")
    def _tested_first(self) -> Self:
        if self.promote and not self.test:
            raise ValueError("`promote` needs `test = true`")
        return self
