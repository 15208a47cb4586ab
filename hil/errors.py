"""The exceptions that hil raises deliberately."""

import errno
from pathlib import Path

from hil_drivers.core.errors import InputError
from hil_drivers.links.base import LinkError

__all__ = ["InputError", "LinkError", "RunAbortedError", "is_disk_full"]


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether `error` reports a full disk, an exceeded quota or a file size limit."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RunAbortedError(Exception):
    """The exception `cause` ended a run early. `folder` has its record, with the beam's state."""

    def __init__(self, folder: Path, cause: BaseException) -> None:
        has_message = isinstance(cause, LinkError | OSError)
        reason = f": {str(cause).rstrip('.')}" if has_message else f" by {cause!r}"
        super().__init__(f"The run was cut short{reason}. Its record so far is in {folder}.")
        self.folder = folder
