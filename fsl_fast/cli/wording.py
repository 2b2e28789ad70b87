"""Messages name options as Python does, in backticks. On the command line they are shown as flags."""

from __future__ import annotations

import logging
import re
from functools import cache

import typer

from fsl_fast.cli.commands import app

OPTION = re.compile(r"`([a-z][a-z0-9_.]*)(?:=([^`]*))?`")


def with_flags(message: str) -> str:
    """`image_size` -> --image-size; `head='ridge'` -> --head ridge; `resume=True` -> --resume; `lr=1` -> --set lr=1"""

    def spelled(match: re.Match[str]) -> str:
        name, value = match.groups()
        if (flag := "--" + name.replace("_", "-")) not in _flags():
            return match[0] if value is None else f"--set {name}={value}"
        return flag if value in (None, "True") else f"""{flag} {value.strip("'")}"""

    return OPTION.sub(spelled, message)


def reword(record: logging.LogRecord) -> bool:
    """A filter for the logger."""
    record.msg, record.args = with_flags(record.getMessage()), ()
    return True


@cache
def _flags() -> set[str]:
    verbs = typer.main.get_group(app).commands.values()
    return {flag for verb in verbs for parameter in verb.params for flag in parameter.opts}
