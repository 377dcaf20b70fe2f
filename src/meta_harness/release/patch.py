"""Takes a candidate's changes back to the app: as a patch for its working tree, or as a new branch.

The changes are those since the baseline that the candidate descends from. They are merged into the files as
they are now, so what the user changed meanwhile stays, and so does what no snapshot ever held.
"""

import os
import stat
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.evaluation.baseline import snapshot
from meta_harness.evaluation.project import Project
from meta_harness.inputs.app import app_root
from meta_harness.inputs.git import Git
from meta_harness.inputs.merge import Content, OverlapError, content_of, merge_file
from meta_harness.records import folders_of
from meta_harness.release.pull_request import Descent, commit_message, find_descent, some_paths

_PLAIN, _EXECUTABLE = "100644", "100755"


class ConflictError(MetaHarnessError):
    """The app has changed where the candidate changes it."""


@dataclass(frozen=True)
class Patch:
    diff: bytes
    """Empty if the app has these changes already."""
    notes: list[str]


@dataclass(frozen=True)
class Branch:
    name: str
    commit: str
    message: str
    notes: list[str]


_Files = Mapping[str, Content | None]
"""By path from the top of the repository. None is a file that is not there."""


def export_patch(project: Project, name: str, *, merge: bool = True) -> Patch:
    """Raises ConflictError. Without `merge`, the diff is against the baseline, whatever the app is now."""
    with project.analysis() as analysis:
        descent = find_descent(project, analysis, name)
    top, prefix = _locate(project)
    old, new = _changes(descent, prefix)
    notes = []
    if merge:
        present, others = _working_files(top, new)
        old, new = present, _merge(name, old, new, present, others, "the working tree")
        if drift := _drift(project, descent, None):
            notes.append(f"The app has changed since {name} was scored, in {some_paths(drift)}. That stays.")
    if old == new:
        return Patch(b"", [f"The patch is empty: the app has all that {name} has."])
    return Patch(_diff(old, new), notes)


def export_branch(project: Project, name: str, branch: str | None = None) -> Branch:
    """One commit on top of HEAD. Writes only objects and the new branch. Raises ConflictError."""
    with project.analysis() as analysis:
        descent = find_descent(project, analysis, name)
        top, prefix = _locate(project)
        git, branch = Git(top), branch or f"meta-harness/{name}"
        head = _check_repository(git, branch)
        old, new = _changes(descent, prefix)
        present, others = _committed_files(git, head, new)
        old, new = (_as_committed(git, files, present) for files in (old, new))
        merged = _merge(name, old, new, present, others, "HEAD")
        if merged == present:
            raise InputError(f"There is nothing to commit: HEAD has all that {name} has.")
        drift = _drift(project, descent, head)
        message = commit_message(project, analysis, descent, drift)
    identity = {} if git.ask("var", "GIT_COMMITTER_IDENT") else _own_identity()
    tree = _write_tree(git, merged, head)
    commit = git.line("commit-tree", "-p", head, tree, stdin=message.encode(), **identity)
    # `create` refuses a branch that has appeared meanwhile.
    order = os.fsencode(f"create refs/heads/{branch}\0{commit}\0")
    git.run("update-ref", "-m", "meta-harness export branch", "-z", "--stdin", stdin=order, **identity)
    notes = [
        f"{name} was scored on files that differ from HEAD's: {some_paths(drift)}. The branch has HEAD's, "
        "and none of your uncommitted work."
    ]
    return Branch(branch, commit, message, notes if drift else [])


def _locate(project: Project) -> tuple[Path, str]:
    """The top of the repository, or the plain folder; and what precedes a tree's paths there.

    `git apply` reads paths from the top wherever it runs, and silently skips those outside its folder.
    """
    assert project.config.app
    folder = app_root(project.config.app, project.root)
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Mend `[app] root`.")
    top = Path(Git(folder).ask("rev-parse", "--show-toplevel") or folder).resolve()
    return top, "".join(f"{part}/" for part in folder.relative_to(top).parts)


def _check_repository(git: Git, branch: str) -> str:
    """Returns the commit of HEAD."""
    if not (head := git.ask("rev-parse", "--verify", "HEAD^{commit}")):
        raise InputError(f"{git.folder} is not a git repository with a commit. Use `export patch` instead.")
    if git.ask("check-ref-format", "--branch", branch) != branch:
        raise InputError(f"Git takes no branch named {branch!r}. Give another with --branch.")
    if git.ask("rev-parse", "--verify", f"refs/heads/{branch}"):
        raise InputError(f"The branch {branch} exists, and is never overwritten. Give another with --branch.")
    return head


def _own_identity() -> dict[str, str]:
    parts = {"NAME": "meta-harness", "EMAIL": "meta-harness@localhost"}
    return {f"GIT_{role}_{part}": text for role in ("AUTHOR", "COMMITTER") for part, text in parts.items()}


def _changes(descent: Descent, prefix: str) -> tuple[_Files, _Files]:
    """The files that differ, as the baseline has them and as the candidate does."""
    paths = descent.tree.differences(descent.baseline_tree)
    return (
        {prefix + path: content_of(descent.baseline_tree, path) for path in paths},
        {prefix + path: content_of(descent.tree, path) for path in paths},
    )


def _drift(project: Project, descent: Descent, ref: str | None) -> list[str]:
    """The files in which the app is now like neither the baseline nor the candidate."""
    now = snapshot(project.read_task(), ref).tree
    return sorted({*now.differences(descent.baseline_tree)} & {*now.differences(descent.tree)})


def _working_files(top: Path, paths: Collection[str]) -> tuple[_Files, set[str]]:
    """Those at these paths; and whatever else lies at, above or below one, and is no folder."""
    others = {path for path in folders_of(paths) if os.path.islink(top / path) or os.path.isfile(top / path)}
    present: dict[str, Content | None] = dict.fromkeys(paths)
    for path in paths:
        place = top / path
        if folders_of([path]) & others or not os.path.lexists(place):
            continue
        mode = place.lstat().st_mode
        if stat.S_ISREG(mode):
            present[path] = Content(place.read_bytes(), bool(mode & stat.S_IXUSR))
        elif stat.S_ISDIR(mode):
            others |= {str(each.relative_to(top)) for each in place.rglob("*") if not each.is_dir()}
        else:
            others.add(path)
    return present, others - {path for path in paths if present[path]}


def _committed_files(git: Git, commit: str, paths: Collection[str]) -> tuple[_Files, set[str]]:
    """Those at these paths, and the paths of all other files, links and submodules."""
    present: dict[str, Content | None] = dict.fromkeys(paths)
    others = set()
    for entry in git.line("ls-tree", "-rz", "--full-tree", commit).split("\0")[:-1]:
        fields, path = entry.split("\t", 1)
        mode, _, blob = fields.split()
        if path in present and mode in (_PLAIN, _EXECUTABLE):
            present[path] = Content(git.run("cat-file", "blob", blob), mode == _EXECUTABLE)
        else:
            others.add(path)
    return present, others


def _as_committed(git: Git, files: _Files, committed: _Files) -> _Files:
    """With the line endings and filters that `git add` would apply. Stores nothing in the repository."""
    converted = dict(files)
    with tempfile.TemporaryDirectory() as objects:
        for path, file in files.items():
            stored = committed[path]
            # As in git, a text that was committed with CRLF keeps it.
            if file and not (stored and b"\r\n" in stored.data and b"\0" not in stored.data):
                words = "hash-object", "-w", "--stdin", f"--path={path}"
                blob = git.line(*words, stdin=file.data, GIT_OBJECT_DIRECTORY=objects)
                data = git.run("cat-file", "blob", blob, GIT_OBJECT_DIRECTORY=objects)
                converted[path] = file._replace(data=data)
    return converted


def _merge(name: str, old: _Files, new: _Files, present: _Files, others: set[str], where: str) -> _Files:
    """`present` with the changes from `old` to `new`. `others` are the paths that hold something else."""
    merged, conflicts = dict(present), {}
    for path in new:
        if blocking := others & {path, *folders_of([path])}:
            conflicts[path] = f"{min(blocking)} is a link, a submodule or a file in the way"
            continue
        try:
            merged[path] = merge_file(old[path], new[path], present[path])
        except OverlapError:
            conflicts[path] = _reason(name, where, old[path], new[path], present[path])
    kept = {path for path in merged if merged[path]}
    conflicts |= dict.fromkeys(kept & folders_of(kept | others), f"it is a folder in {where}")
    if conflicts:
        lines = [f"  {path}: {reason}" for path, reason in sorted(conflicts.items())]
        advice = "If that is work which you have not committed, commit it first. " * (where == "HEAD")
        advice += (
            "`search` starts from the app as it is now. To merge by hand, give the output of "
            f"`export patch {name} --no-merge` to `git apply --3way` or `--reject`."
        )
        raise ConflictError("\n".join([f"{name} is in conflict with {where}:", *lines, advice]))
    return merged


def _reason(name: str, where: str, before: Content | None, after: Content | None, now: Content | None) -> str:
    """Why one file could not be merged."""
    if before is None:
        return f"{name} adds it, and {where} has another file of that name"
    if after is None:
        return f"{name} deletes it, and it has changed in {where}"
    if now is None:
        return f"{name} edits it, and it is not in {where}"
    return f"{where} differs from the baseline where {name} edits it"


def _diff(old: _Files, new: _Files) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        git = Git(Path(scratch), own=True)
        git.run("init", "--bare", "--template=")
        trees = _write_tree(git, old), _write_tree(git, new)
        return git.run("diff-tree", "--patch", "--binary", "--full-index", *trees)


def _write_tree(git: Git, files: _Files, commit: str | None = None) -> str:
    """The commit's tree with these changes, made in an index of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        index = f"{scratch}/index"
        git.run("read-tree", commit or "--empty", GIT_INDEX_FILE=index)
        lines = []
        for path, file in files.items():
            # Mode 0 removes a path, and takes any well-formed id.
            blob = git.line("hash-object", *["-w"] * bool(file), "--stdin", stdin=file.data if file else b"")
            mode = "0" if file is None else _EXECUTABLE if file.executable else _PLAIN
            lines.append(f"{mode} {blob}\t{path}\0")
        git.run("update-index", "-z", "--index-info", stdin=os.fsencode("".join(lines)), GIT_INDEX_FILE=index)
        return git.line("write-tree", GIT_INDEX_FILE=index)
