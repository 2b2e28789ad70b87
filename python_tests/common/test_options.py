from typing import Literal

import pytest
import torch

from fsl_fast import InputError
from fsl_fast.common.options import Count, Positive, checked, complete, parse_spec


def target(
    *, steps: Count = 3, lr: Positive = 0.1, fast: bool = False, kind: Literal["a", "b"] = "a", cap: int | None = None
):
    pass


target.__module__ = "fsl_fast.heads"  # the bare numbers of a user's own part may be negative


def test_typed_text_becomes_values():
    name, given = parse_spec("x: steps=5, lr=1e-3,fast=True,kind=b,cap=0")
    assert name == "x"
    assert complete(name, target, given) == {"steps": 5, "lr": 0.001, "fast": True, "kind": "b", "cap": 0}
    assert complete(name, target, {}) == {"steps": 3, "lr": 0.1, "fast": False, "kind": "a", "cap": None}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("x:step=1", "Did you mean 'steps'"),
        ("x:steps", "name=value"),
        ("x:steps=0", "1 or more"),
        ("x:steps=1.5", "whole number"),
        ("x:cap=-1", "0 or more"),
        ("x:lr=nan", "above 0"),
        ("x:lr=inf", "above 0"),
        (f"x:steps={2**63}", "at most 9223372036854775807"),
        ("x:lr=1e39", "at most 1e"),
        ("x:fast=maybe", "true or false"),
        ("x:kind=c", "a, b"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(InputError, match=message):
        complete("x", target, parse_spec(spec)[1])


def test_a_seed_may_be_whatever_torch_takes():
    torch.Generator().manual_seed(checked("seed", str(2**64 - 1), int))
    with pytest.raises((RuntimeError, ValueError), match="Overflow"):
        torch.Generator().manual_seed(2**64)
    with pytest.raises(InputError, match="seed must be at most"):
        checked("seed", 2**64, int)
