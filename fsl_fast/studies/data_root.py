"""A study's source and targets under its data root. Opens each target once, and remembers why one failed."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from fsl_fast.common.errors import InputError
from fsl_fast.common.job_options import Selection
from fsl_fast.data import ImageSet, check_episodes, open_source
from fsl_fast.data.opening import open_selection
from fsl_fast.evaluation.options import Scoring
from fsl_fast.studies.plan import Plan


class DataRoot:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.opened: dict[tuple[str, Selection], ImageSet | InputError] = {}

    def path(self, name: str) -> Path:
        path = self.root / Path(name).expanduser()
        if not path.exists():
            raise InputError(f"{path} is missing: put the set there, or a link to it.")
        return path

    def source(self, plan: Plan) -> tuple[ImageSet, ImageSet | None]:
        return open_source(self.path(plan.source), Selection(**plan.reading.values()))

    def target(self, name: str, options: Scoring) -> ImageSet:
        key = name, Selection.of(options)
        if key not in self.opened:
            try:
                self.opened[key] = open_selection(self.path(name), options)
            except InputError as error:
                self.opened[key] = error
        if isinstance(found := self.opened[key], InputError):
            raise found
        return found

    def found(self, name: str, options: Scoring) -> ImageSet | None:
        with suppress(InputError):
            return self.target(name, options)
        return None

    def refusal(self, name: str, shot: int, options: Scoring) -> str | None:
        """Why the target cannot give such episodes, if it cannot."""
        try:
            check_episodes(self.target(name, options), options.way, shot, options.query, options.imbalance)
        except InputError as error:
            return str(error)
        return None

    def obstacles(self, plan: Plan) -> list[tuple[str, str]]:
        """Each target that is missing, unreadable or too small, and why."""
        found = ((name, self.refusal(name, shot, options)) for name, shot, options in plan.demands())
        return list(dict.fromkeys((name, why) for name, why in found if why))
