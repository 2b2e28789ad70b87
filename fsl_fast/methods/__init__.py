"""Source training: one file a method, and the projector that each can use."""

from __future__ import annotations

from typing import Any

from fsl_fast.common.plugins import Registry
from fsl_fast.methods.anil import ANIL
from fsl_fast.methods.base import Batch, EpisodeBatch, Method
from fsl_fast.methods.baseline import Baseline, BaselinePlusPlus
from fsl_fast.methods.can import CAN
from fsl_fast.methods.dn4 import DN4
from fsl_fast.methods.ldp_net import LDPNet
from fsl_fast.methods.maml import BOIL, MAML
from fsl_fast.methods.matchingnet import MatchingNet
from fsl_fast.methods.mct import MCT
from fsl_fast.methods.mtl import MTL
from fsl_fast.methods.projector import PROJECTORS, Projector
from fsl_fast.methods.protonet import ProtoNet
from fsl_fast.methods.recipe import BatchRecipe, EpisodicRecipe, Recipe
from fsl_fast.methods.relationnet import RelationNet
from fsl_fast.methods.rfs import RFS
from fsl_fast.methods.tmhfs import TMHFS
from fsl_fast.methods.tpn import TPN

__all__ = [
    "METHODS",
    "PROJECTORS",
    "Batch",
    "BatchRecipe",
    "EpisodeBatch",
    "EpisodicRecipe",
    "Method",
    "Projector",
    "Recipe",
    "settings_of_run",
]

_BUILT_IN: dict[str, type[Method[Any]]] = {
    "baseline": Baseline,
    "baseline++": BaselinePlusPlus,
    "rfs": RFS,
    "maml": MAML,
    "anil": ANIL,
    "boil": BOIL,
    "mtl": MTL,
    "protonet": ProtoNet,
    "dn4": DN4,
    "can": CAN,
    "mct": MCT,
    "tmhfs": TMHFS,
    "matchingnet": MatchingNet,
    "relationnet": RelationNet,
    "tpn": TPN,
    "ldp-net": LDPNet,
}
METHODS = Registry("method", _BUILT_IN)


def settings_of_run(training: dict[str, Any]) -> dict[str, Any]:
    """All that a checkpoint's `training` record was made with, including settings that are newer than the record."""
    recorded = training["settings"]
    kind = METHODS.get(recorded["method"])  # a run can be evaluated without the plug-in that trained it
    return {**(kind.recipe_type.former_defaults if kind else {}), **recorded}
