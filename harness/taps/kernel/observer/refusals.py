"""Works out whether a file's permissions, or a read-only mount, are about to stop an access."""

import os
import stat
from contextlib import suppress

from harness.taps.inside.touch_detection.access_log import PERMISSION_DENIED, READ_ONLY
from harness.taps.kernel.observer.paths import Found

_OVERRIDE, _READ_SEARCH = 1 << 1, 1 << 2
"""The capabilities CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH."""


def refusal(thread: int, found: Found, wanted: int, *, changes_folder: bool, is_write: bool) -> str | None:
    """Return why the kernel will refuse, or None if it may not.

    `wanted` has the `os.access` bits that the file itself must grant.
    """
    is_stored = found.status is None or stat.S_IFMT(found.status.st_mode) in (stat.S_IFREG, stat.S_IFDIR)
    if is_write and found.is_read_only and is_stored:
        return READ_ONLY
    needs = [(folder, os.X_OK) for folder in found.folders]
    if changes_folder and found.folders:
        needs.append((found.folders[-1], os.W_OK))
    elif found.status is not None:
        needs.append((found.status, wanted))
    needs = [(status, bits) for status, bits in needs if status.st_mode & bits * 0o111 != bits * 0o111]
    if not needs:  # Anyone may.
        return None
    user = _User(thread)
    if all(user.may(*need) for need in needs) or _has_access_list(found.path):
        return None
    return PERMISSION_DENIED


class _User:
    """The identity with which a thread uses files."""

    def __init__(self, thread: int) -> None:
        with open(f"/proc/{thread}/status", encoding="latin-1") as lines:
            fields = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
        self._id = int(fields["Uid"][3])
        self._groups = {int(group) for group in (fields["Gid"][3], *fields["Groups"])}
        self._capabilities = int(fields["CapEff"][0], 16)

    def may(self, status: os.stat_result, wanted: int) -> bool:
        if self._capabilities & _OVERRIDE or (self._capabilities & _READ_SEARCH and not wanted & os.W_OK):
            return True
        if status.st_uid == self._id:
            granted = status.st_mode >> 6
        elif status.st_gid in self._groups:
            granted = status.st_mode >> 3
        else:
            granted = status.st_mode
        return granted & wanted == wanted


def _has_access_list(path: str | None) -> bool:
    """An access control list on the way may grant what the mode denies."""
    while path and path != "/":
        with suppress(OSError):
            os.getxattr(path, "system.posix_acl_access")
            return True
        path = os.path.dirname(path)
    return False
