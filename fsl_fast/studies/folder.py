"""A study's output folder: where each run and each job's results lie, and how far they have come."""

from __future__ import annotations

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fsl_fast.common.errors import InputError
from fsl_fast.common.files import atomic
from fsl_fast.common.stored import check_format
from fsl_fast.data import ImageSet
from fsl_fast.evaluation.headings import Target, as_begun, is_finished, systems_of
from fsl_fast.methods import settings_of_run
from fsl_fast.model import Model
from fsl_fast.store import results, tensor_file
from fsl_fast.store.checkpoints import KIND, LAST
from fsl_fast.studies.plan import Job, Run
from fsl_fast.training.settings import FITTED

# A folder keeps its format. In format 1, table-a3 and some defaults depart from the papers' code.
FORMAT = 2
STUDY, RUNS, ANALYSIS = "study.json", "runs", "analysis"


class StudyFolder:
    def __init__(self, path: Path, fingerprints: list[str]) -> None:
        """`fingerprints` are those of the source's training and validation images."""
        self.path, self.fingerprints = path, fingerprints

    def run(self, run: Run) -> Path:
        return self.path / RUNS / run.folder_name(self.fingerprints)

    def results(self, job: Job) -> Path:
        """Two jobs may share it, since `evaluate` reuses only what has the same weights, images and options."""
        words = " ".join(part for part in (Path(job.data).name, job.adapter, job.views) if part and part != "none")
        return self.run(job.run) / "results" / (re.sub(r"[^\w+]+", "-", words)[:60].strip("-") or "target")

    def training(self, run: Run) -> dict[str, Any] | None:
        """The record in the run's latest checkpoint."""
        last = self.run(run) / LAST
        return tensor_file.read(last, KIND)[0]["training"] if last.exists() else None

    def share_left(self, run: Run) -> float | None:
        """Of the run's steps; None once it has finished."""
        if (training := self.training(run)) is None:
            return 1.0
        for name, value in asdict(run.recipe).items():  # the folder's name covers only what the recipe states
            if name not in FITTED and (was := settings_of_run(training).get(name, value)) != value:
                raise InputError(
                    f"{self.run(run)} was trained with {name} = {was}, and the default is now {value}: "
                    "delete that folder, or state the setting in the recipe."
                )
        step, total = training["progress"]["step"], training["total_steps"]
        return 1 - step / total if step < total or training["progress"].get("validating") else None

    def holds(self, job: Job, images: ImageSet, model: Model, weights: str) -> bool:
        """Whether each of the job's cells is there, for the run's trained model and its backbone's digest."""
        folder, options = self.results(job), job.options()
        stored = results.read_rows(folder)
        (system,) = systems_of(job.run.label, model.at_size(options.image_size), options)
        _, planned = as_begun(system, Target(job.data, job.data, images), options, weights, stored, folder)
        return is_finished(planned, stored)

    def write_summary(self, title: str, runs: list[Run], failures: list[tuple[str, str]]) -> None:
        content = {
            "format": format_of(self.path),
            "title": title,
            "runs": {run.label: str(self.run(run).relative_to(self.path)) for run in runs},
            "failures": [{"what": what, "why": why} for what, why in failures],
        }
        with atomic(self.path / STUDY) as partial:
            partial.write_text(json.dumps(content, indent=1) + "\n")


def format_of(path: Path) -> int:
    summary = path / STUDY
    if not summary.exists():  # in format 1, several processes wrote it only once all of their runs had ended
        return 1 if any(path.glob(f"{RUNS}/*-{'[0-9a-f]' * 12}/{LAST}")) else FORMAT
    try:
        found = json.loads(summary.read_bytes())["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{summary} is damaged: restore it, or choose another `out`.") from error
    check_format(summary, found, FORMAT)
    return found


def refuse_other_results(path: Path) -> None:
    """A study rewrites results.json, where `eval` only adds to it."""
    summary = path / STUDY
    ours = summary.is_file() and b'"failures": [' in summary.read_bytes()
    for file in (summary, path / results.RESULTS):
        if file.exists() and not ours:
            raise InputError(f"{file} is not from a study, and would be replaced: choose another `out`.")
