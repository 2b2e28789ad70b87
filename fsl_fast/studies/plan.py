"""From a recipe to its runs and the cells of its table. Every name is checked here, before any work."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, get_type_hints

from fsl_fast import adapt, backbones, heads
from fsl_fast.common.errors import InputError, look_up, unknown
from fsl_fast.common.options import Count, as_list, checked, distinct, parse_spec
from fsl_fast.data import parse_views
from fsl_fast.data.sampling import check_protocol
from fsl_fast.features.embedding import Precision
from fsl_fast.heads.ldp import LDP
from fsl_fast.images.preprocessing import check_side
from fsl_fast.methods import METHODS, Recipe
from fsl_fast.studies.recipe import Group, Section, StudyRecipe, settings_of, with_options
from fsl_fast.training.training import BEYOND_RECIPE, DEFAULT_METHOD, make_recipe

PARENTS = ("init", "teacher")
ALL_CLASSES = "all"
# Of an evaluation or an analysis: the type of each option that takes one value.
TYPES: dict[str, Any] = {
    **dict.fromkeys(("way", "query", "episodes", "image_size", "bit_depth"), Count),
    "seed": int,
    "imbalance": float,
    "precision": Precision,
    "skip_unreadable": bool,
    "name": str,
}
DEFAULTS: Section = {"way": 5, "query": 15, "episodes": 600, "seed": 0}


@dataclass(frozen=True, eq=False)
class Run:
    label: str
    settings: Section  # as `train` takes them, but for the parents
    recipe: Recipe
    backbone: str
    parents: dict[str, Run]
    group: Group
    defaults: Section  # where the study's are not today's; they are no part of the folder's name

    def folder_name(self, fingerprints: list[str]) -> str:
        """It covers all that decides the weights, so a run whose settings or images changed is another folder."""
        parents = {role: parent.folder_name(fingerprints) for role, parent in self.parents.items()}
        digest = hashlib.sha256(json.dumps([self.settings, parents, fingerprints], sort_keys=True).encode())
        words = f"{self.settings['method']} {parse_spec(self.backbone)[0]} {self.recipe.projector}"
        return f"{re.sub(r'[^a-z0-9+]+', '-', words)}-{digest.hexdigest()[:12]}"


@dataclass(frozen=True, eq=False)
class Job:
    """The cells that share their features: one run on one target, with every head and number of shots."""

    run: Run
    name: str | None
    data: str
    adapter: str | None  # None is the method's own, as it is among the heads
    views: str
    heads: list[str | None]
    shots: list[int]
    options: Section  # the rest of `evaluate`'s

    def __str__(self) -> str:
        parts = [self.name or self.run.label, self.adapter, f"views {self.views}" * (self.views != adapt.NONE)]
        heads = ", ".join(head or "its own head" for head in self.heads)
        return f"{', '.join(filter(None, parts))} on {self.data} ({heads}; {', '.join(map(str, self.shots))}-shot)"

    def cells(self) -> list[Job]:
        return [replace(self, heads=[head], shots=[shot]) for head, shot in product(self.heads, self.shots)]


@dataclass(frozen=True)
class Plan:
    title: str
    source: str
    reading: Section  # how the source's files are read
    runs: list[Run]  # each after those that it needs
    jobs: list[Job]
    analysis: Section | None  # the options of `analyze`
    adapter_options: dict[str, Section]

    def jobs_of(self, run: Run) -> list[Job]:
        return [job for job in self.jobs if job.run is run]

    def demands(self) -> list[tuple[str, int, Section]]:
        """Each use of a target: its name, the shots, and the other options."""
        analysed = (
            [(name, self.analysis["shot"], self.analysis) for name in self.analysis["data"]] if self.analysis else []
        )
        return [(job.data, shot, job.options) for job in self.jobs for shot in job.shots] + analysed

    def adapter_of(self, job: Job, own: str) -> str | None:
        """The job's adapter, or else the method's `own`, with the options that the command line gave it."""
        spec = job.adapter or own
        options = self.adapter_options.get(parse_spec(spec)[0])
        return with_options(spec, options) if options else job.adapter

    def views_of_line(self, job: Job) -> str:
        """Jobs of one name that have different views for different targets make one line, as TMHFS+DA does."""
        line = [other for other in self.jobs_of(job.run) if job.name and other.name == job.name]
        one_a_target = len({other.data for other in line}) == len(line)
        return " / ".join(dict.fromkeys(other.views for other in line)) if line and one_a_target else job.views


def make_plan(recipe: StudyRecipe, reading: Section) -> Plan:
    for name, options in recipe.adapter_options.items():
        _check_part("adapter", with_options(name, options), adapt.ADAPTERS)
    runs: list[Run] = []
    for group in recipe.groups:
        runs += _runs_of(group, runs, recipe.former)
    labels = [run.label for run in runs]
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise InputError(f"Two runs are called '{repeated[0]}': give their [[run]] tables different names.")
    jobs = [job for run in runs for block in run.group.evaluations for job in _jobs_of(run, block, recipe.former)]
    analysis = None
    if (block := recipe.analysis) and block["data"]:
        if len(shots := _shots_of(block)) > 1:
            raise InputError(f"An analysis takes one number of shots, not {shots}: choose it with `analyze.shot=5`.")
        analysis = {**_typed_options(block), "shot": shots[0], "data": block["data"]}
    plan = Plan(recipe.title, recipe.source, reading, runs, jobs, analysis, recipe.adapter_options)
    _check_limits(plan)
    return plan


def _check_limits(plan: Plan) -> None:
    """Refuse sizes over the limits before any image is read, and not after days of training."""
    for run in plan.runs:
        run.recipe.preprocessing()
    for _, shot, options in plan.demands():
        check_protocol(options["way"], shot, options["query"], options["episodes"])
        check_side(options.get("image_size"))


def _runs_of(group: Group, earlier: list[Run], former: bool) -> list[Run]:
    axes = {key: distinct(values) for key, values in group.settings.items()}
    methods = [str(method) for method in axes.pop("method", [DEFAULT_METHOD])]
    runs = []
    for method in methods:
        kind = look_up("method", method, METHODS)
        defaults = kind.recipe_type.former_defaults if former else {}
        # A setting that the method lacks, such as ProtoNet's batch, is there for the study's other methods.
        own = {key: values for key, values in axes.items() if key in settings_of(method)}
        for values in product(*own.values()):
            given = dict(zip(own, values, strict=True))
            parents = {role: _parent(str(given.pop(role)), given, earlier) for role in PARENTS if role in given}
            backbone = str(
                given.get("backbone", parents["init"].backbone if "init" in parents else kind.default_backbone)
            )
            if not backbone.startswith(backbones.TIMM):
                look_up("backbone", parse_spec(backbone)[0], backbones.BACKBONES)
            recipe = make_recipe({**defaults, **given, "method": method, "backbone": backbone})[1]
            typed = {key: getattr(recipe, key) for key in [*given, "projector", "seed"] if key not in BEYOND_RECIPE}
            settings = {"method": method, "backbone": backbone, **typed}

            words = [method if len(methods) > 1 or not group.name else None, group.name]
            words += [_word(key, value) for key, value in zip(own, values, strict=True) if len(own[key]) > 1]
            runs.append(Run(" ".join(filter(None, words)), settings, recipe, backbone, parents, group, defaults))
    return runs


def _word(key: str, value: Any) -> str:
    if (key, value) == ("projector", "none") or value is False:
        return ""
    return key if value is True else str(value) if key == "backbone" else f"{key}={value}"


def _parent(name: str, child: Section, earlier: list[Run]) -> Run:
    """Of the runs of that name, the one that agrees with the child on each of their axes."""
    named = [run for run in earlier if run.group.name == name]
    if not named:
        if names := dict.fromkeys(run.group.name for run in earlier if run.group.name):
            raise unknown("earlier [[run]]", name, names)
        raise InputError(f'There is no earlier [[run]] to start or learn from: give one name = "{name}".')
    axes = [key for key in named[0].settings if any(run.settings.get(key) != named[0].settings[key] for run in named)]
    fitting = [run for run in named if all(str(run.settings.get(key)) == str(child.get(key)) for key in axes)]
    if len(fitting) != 1:
        raise InputError(
            f"'{name}' is {len(named)} runs, which differ in {', '.join(axes) or 'their parents'}. "
            "A run that starts or learns from it must have the values of exactly one of them."
        )
    return fitting[0]


def _typed_options(block: Section) -> Section:
    """The options of an [eval] or an [analyze] that take one value, checked, over their defaults."""
    options = {**DEFAULTS, **{key: checked(key, value, TYPES[key]) for key, value in block.items() if key in TYPES}}
    if (classes := block.get("classes", ALL_CLASSES)) != ALL_CLASSES:
        options["classes"] = [str(name) for name in classes] if isinstance(classes, list) else str(classes)
    return options


def _shots_of(block: Section) -> list[int]:
    return list(dict.fromkeys(checked("shot", shot, Count) for shot in as_list(block.get("shot", 5))))


def _jobs_of(run: Run, block: Section, former: bool) -> list[Job]:
    options = _typed_options(block)
    name = options.pop("name", None)
    if name and _axes(run.group):
        name = f"{name} ({run.label})"
    specs: dict[str, list[Any]] = {
        key: list(dict.fromkeys(map(str, as_list(block[key])))) if key in block else [default]
        for key, default in (("head", None), ("adapter", None), ("views", adapt.NONE))
    }
    for head in filter(None, specs["head"]):
        _check_part("head", head, heads.HEADS)
    if former:
        specs["head"] = [head and _former_head(head) for head in specs["head"]]
    for adapter in set(specs["adapter"]) - {None, adapt.NONE}:
        _check_part("adapter", adapter, adapt.ADAPTERS)
    for views in set(specs["views"]) - {adapt.NONE}:
        parse_views(views)
    return [
        Job(run, name, data, adapter, views, specs["head"], _shots_of(block), options)
        for adapter, views, data in product(specs["adapter"], specs["views"], block["data"])
    ]


def _former_head(spec: str) -> str:
    """The words that now ask for the formula that `spec` had."""
    name, options = parse_spec(spec)
    if name == "ldp" and "rounds" in options:
        return with_options(spec, {**LDP.former_defaults, **options})
    return spec


def _axes(group: Group) -> list[str]:
    return [key for key, values in group.settings.items() if len(distinct(values)) > 1]


def _check_part(kind: str, spec: str, registry: dict[str, Any]) -> None:
    name, options = parse_spec(spec)
    hints = get_type_hints(look_up(kind, name, registry).__init__, include_extras=True)
    known = [option for option in hints if option not in ("return", "args", "kwargs")]
    for option, value in options.items():
        if option not in known:
            raise unknown(f"option of {name}", option, known) if known else InputError(f"{name} has no options.")
        checked(option, value, hints[option])
