"""Takes what would identify a person or a machine out of a message."""

import contextlib
import getpass
import os
import platform
import re

_FOLDERS = re.compile(r"(?<![\w/])(?:~|\.{0,2})(?:/[^\s/'\"():,]+)+/")


def anonymous(text: str) -> str:
    """The text without the user's name or the host's, and with only the last part of each path."""
    if home := os.path.expanduser("~").rstrip("/"):  # It may have spaces, unlike `_FOLDERS`.
        text = re.sub(rf"{re.escape(home)}(?![\w-])", "~", text)
    text = _FOLDERS.sub(".../", text)
    host = platform.node()
    names = {host: "HOST", host.partition(".")[0]: "HOST"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "USER"
    for name, placeholder in names.items():
        if name:
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", placeholder, text)
    return text
