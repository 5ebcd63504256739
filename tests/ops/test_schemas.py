"""A schema only grows at its end, so that old calls and exported programs keep working.

`schemas.txt` holds each op's. Add a new op's line, and extend a line when its op grows.
"""

from pathlib import Path

import pytest
import torch

from torch_pypto._ops.families import CONTRACTS

LINES = Path(__file__).with_name("schemas.txt").read_text().splitlines()
PINNED = {line.partition("(")[0].removeprefix("pypto::"): line for line in LINES}


def has_only_grown(old, new):
    (before, result), (after, new_result) = (schema.split(") -> ") for schema in (old, new))
    added = after.split(", ")[len(before.split(", ")) :]
    kept = (", ".join([before, *added]), result) == (after, new_result)
    return kept and all("=" in argument for argument in added)


@pytest.mark.parametrize("name", CONTRACTS | PINNED)
def test_a_schema_only_grows_at_its_end(name):
    assert has_only_grown(PINNED[name], str(getattr(torch.ops.pypto, name).default._schema))


@pytest.mark.parametrize(
    ("new", "is_allowed"),
    [
        ("f(Tensor x, int n=1, Tensor? y=None) -> Tensor", True),
        ("f(Tensor x, int n=1, Tensor y) -> Tensor", False),
        ("f(Tensor x, Tensor? y=None, int n=1) -> Tensor", False),
        ("f(Tensor x, int n=10) -> Tensor", False),
        ("f(Tensor(a!) x, int n=1) -> Tensor", False),
        ("f(Tensor x) -> Tensor", False),
        ("f(Tensor x, int n=1) -> (Tensor, Tensor)", False),
    ],
)
def test_what_counts_as_growing(new, is_allowed):
    assert has_only_grown("f(Tensor x, int n=1) -> Tensor", new) == is_allowed
