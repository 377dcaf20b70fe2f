"""File access rules, which also keep a process from tracing or inspecting those outside them."""

import os
import stat
import struct

from meta_harness.harness.kernel import call

TRUNCATE_ABI = 3
SIGNAL_ABI = 6

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICE = 1 << 6 | 1 << 11
_TRUNCATE = 1 << 14
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SCOPE_SOCKETS_AND_SIGNALS = 3


def abi() -> int:
    """The kernel's Landlock version, or 0 without Landlock."""
    try:
        return call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def access_rules(version: int, listable: list[str], readable: list[str], writable: list[str]) -> int:
    """A ruleset that denies every file but those at or below the given paths."""
    rights = _all_rights(version)
    scope = _SCOPE_SOCKETS_AND_SIGNALS if version >= SIGNAL_ABI else 0
    return _ruleset(rights, scope, (listable, _READ_DIR), (readable, _READ), (writable, rights))


def write_rules(version: int, writable: list[str]) -> int:
    """A ruleset that denies writing outside the given paths, and leaves reading as it is."""
    rights = _all_rights(version) & ~_READ
    return _ruleset(rights, 0, (writable, rights))


def enforce(ruleset: int) -> None:
    """Binds this process and its descendants by the ruleset, on top of any earlier one, and closes it."""
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _all_rights(version: int) -> int:
    return (1 << {1: 13, 2: 14}.get(version, 15)) - 1


def _ruleset(handled: int, scope: int, *grants: tuple[list[str], int]) -> int:
    attributes = struct.pack("QQQ", handled, 0, scope)
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for paths, rights in grants:
        for path in paths:
            _allow(ruleset, path, rights & ~_MAKE_DEVICE)
    return ruleset


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except (FileNotFoundError, PermissionError):
        return
    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
        rights &= _FILE_RIGHTS
    call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
    os.close(descriptor)
