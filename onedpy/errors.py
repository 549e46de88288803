"""The errors that onedpy raises."""


class Error(Exception):
    """The base of every onedpy error."""


class InvalidArgument(Error, ValueError):
    """A problem or an argument makes no sense. Nothing has been written."""


class Unimplemented(Error, NotImplementedError):
    """The problem is valid, but no implementation takes it."""


class BackendError(Error, RuntimeError):
    """A driver or library failed or is absent, or memory ran out."""
