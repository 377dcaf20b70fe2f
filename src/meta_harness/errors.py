"""Every failure that is reported as a message. Each says what was wrong and what to do next."""

UNREACHABLE = "The app cannot reach "
"""How the error of a trial begins that asked for an address which it was not given."""


class MetaHarnessError(Exception):
    """The work failed or is incomplete."""

    exit_status = 1
    run_state = "failed"
    """In the view `runs`, the state of a run that it ends."""


class InputError(MetaHarnessError):
    """The user's arguments, settings or files are wrong."""

    exit_status = 2


class SandboxError(MetaHarnessError):
    """Code cannot be confined, or the sandbox broke through no fault of the candidate."""


class ProviderRefusedError(MetaHarnessError):
    """No call can succeed: a bad key, an unknown model, a wrong setting, no credit. Stops the run."""


class ProviderUnavailableError(MetaHarnessError):
    """A call kept failing for a passing reason. Its sample stays pending."""


class UnscoredError(MetaHarnessError):
    """What one sample runs on broke, through no fault of the candidate. The sample stays pending."""


class BudgetExhaustedError(MetaHarnessError):
    """The next call could pass a cap. All that was paid for is kept."""

    run_state = "stopped"

    def __init__(self, message: str, scope: str = "search") -> None:
        super().__init__(message)
        self.scope = scope


class IncompleteError(MetaHarnessError):
    """Some samples are still pending."""


class StoppedError(IncompleteError):
    """Work is left that an iteration's budget could not pay for. Running it again goes on."""

    run_state = "stopped"


class ProposerError(MetaHarnessError):
    """The proposer failed in this iteration. It is recorded, and the search goes on."""


class DeferredError(Exception):
    """A call waits for a batch. Its trial ends unscored, and runs again once the reply is cached."""


class RequestError(Exception):
    """A request to the host failed through the candidate's own fault. Raised again inside the harness."""

    def __init__(self, message: str, kind: str = "bad_request") -> None:
        super().__init__(message)
        self.kind = kind


class NotConfiguredError(RequestError):
    """A model call needs other settings. Even if caught, it fails its trial, and a seed's stops the run."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "not_configured")
