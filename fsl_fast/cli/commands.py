"""A command from a job's options.

A field's annotation gives its type, and whether it may repeat. Its metadata may add `argument` (the name of a
positional one), `flag`, `metavar`, `type` (of one value) and `required`.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer

from fsl_fast.common.job_options import Options
from fsl_fast.common.options import form_of

Verb = Callable[[dict[str, Any]], None]

app = typer.Typer(
    help="Cross-domain few-shot image classification.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def command(name: str, kind: type[Options], without: Collection[str] = ()) -> Callable[[Verb], Verb]:
    """Add the command `name`. The decorated function gets the options that have a value, by their names."""

    def add(verb: Verb) -> Verb:
        def run(**given: Any) -> None:
            verb({key: value for key, value in given.items() if value is not None})

        fields = [field for field in kind.described() if field.name not in without]
        vars(run)["__signature__"] = inspect.Signature(
            [_parameter(field, kind.hints()[field.name]) for field in fields]
        )
        app.command(name, help=inspect.getdoc(verb))(run)
        return verb

    return add


def _parameter(field: dataclasses.Field[Any], hint: Any) -> inspect.Parameter:
    form, notes, default = form_of(hint), field.metadata, field.default
    kind: Any = notes.get("type", form.plain)
    if form.several:
        kind = list[kind]
    if default is dataclasses.MISSING or notes.get("required"):
        default = inspect.Parameter.empty
    elif default in (None, ()):
        kind, default = kind | None, None
    elif form.several:
        default = [default]
    if "argument" in notes:
        described = typer.Argument(metavar=notes["argument"], help=notes["help"])
    else:
        flag = notes.get("flag", "--" + field.name.replace("_", "-"))
        described = typer.Option(flag, metavar=notes.get("metavar"), help=notes["help"])
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(field.name, keyword, default=default, annotation=Annotated[kind, described])
