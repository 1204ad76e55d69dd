"""The errors that a user can act on. The binaries print them without a traceback."""

from tff_wide.notices import Notice


class UserError(Exception):
    """A setting, a file or the machine rules out what was asked. The message names the cause."""

    def __init__(self, text: str, code: str = "refused", fix: str = "") -> None:
        super().__init__(text)
        self.notice = Notice(code, text, fix)


class DivergedError(UserError):
    """A loss or a weight stopped being finite, or the outputs collapsed to a constant."""


class InstallError(UserError):
    """TensorFlow cannot be imported, so no run can train."""


class NewerFormatError(UserError):
    """A stored file is from a later version of tff-wide."""


class DamagedError(UserError):
    """A stored file was cut short or spoiled."""


class BusyError(UserError):
    """Another process holds a folder's lock."""
