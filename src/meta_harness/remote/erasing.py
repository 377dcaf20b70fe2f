"""An erasure in a workspace that may have a remote."""

from contextlib import ExitStack
from dataclasses import replace

from meta_harness.erasure import Erased, erase
from meta_harness.erasure.request import Subject
from meta_harness.errors import MetaHarnessError
from meta_harness.evaluation.project import Project
from meta_harness.remote import lease, pull, push, remote_of
from meta_harness.store.layout import BusyError


def erase_everywhere(
    project: Project, subject: Subject, *, dry_run: bool = False, files: bool = True
) -> Erased:
    """Pulls, erases and pushes under the lease. If the remote fails, this copy is still erased.

    `files` is as in `push`.
    """
    root = project.root
    if not (url := remote_of(root)):
        return erase(project, subject, dry_run=dry_run)
    if dry_run:
        done = erase(project, subject, dry_run=True)
        return replace(done, notes=(*done.notes, f"This counts only what has been pulled from {url}."))
    failure = None
    with ExitStack() as stack:
        try:
            stack.enter_context(lease(root))
            pull(root)
        except BusyError:
            raise
        except MetaHarnessError as error:
            failure = error
        done = erase(Project(root), subject)
        try:
            if not failure:
                push(root, files=files)
        except MetaHarnessError as error:
            failure = error
    if failure:
        return replace(done, left=(*done.left, f"{url} is not erased yet, so erase again later. {failure}"))
    return replace(
        done, notes=(*done.notes, f"{url} is erased too. Each other copy is at its next pull or push.")
    )
