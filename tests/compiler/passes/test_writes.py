"""Writes in place around a layer, and calls that an op refuses: the result is eager's."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.decoder import Decoder
from tests.helpers.models import assert_close_in_fp32
from torch_pypto import FusionWarning

WEIGHTS = torch.randn(4, 32, 32, generator=torch.Generator().manual_seed(0)) * 0.2


def _mlp(x, weights):
    normed = F.rms_norm(x, (32,), weights[4], 1e-6)
    return x + F.linear(
        F.silu(F.linear(normed, weights[1])) * F.linear(normed, weights[2]), weights[3]
    )


def assigned_to_the_input(x, attended, weights):
    x[:] = x + F.linear(attended, weights[0])
    return _mlp(x, weights)


def copied_to_the_input(x, attended, weights):
    return _mlp(x.copy_(x + F.linear(attended, weights[0])), weights)


def copied_over_attention(x, attended, weights):
    return _mlp(attended.copy_(x + F.linear(attended, weights[0])), weights)


def weight_changed_behind_a_copy(x, attended, weights):
    total = x + F.linear(attended, weights[0])
    weights[0].data.mul_(2)
    return _mlp(torch.empty_like(x).copy_(total), weights)


def input_changed_through_data(x, attended, weights):
    x.data[:, -1] += 1
    return _mlp(x + F.linear(attended, weights[0]), weights)


def result_changed_through_data(x, attended, weights):
    out = _mlp(x + F.linear(attended, weights[0]), weights)
    out.data.mul_(2)
    return out + 1


@pytest.mark.parametrize(
    ("block", "fuses"),
    [
        (assigned_to_the_input, False),
        (copied_to_the_input, False),
        (copied_over_attention, False),
        (weight_changed_behind_a_copy, False),
        (input_changed_through_data, True),
        (result_changed_through_data, True),
    ],
)
def test_results_and_inputs_are_eagers(block, fuses, ran):
    found = []
    for function in (torch.compile(block, backend="pypto"), block):
        torch.manual_seed(0)
        inputs, weights = torch.randn(2, 2, 3, 32), [each.clone() for each in WEIGHTS]
        x, attended = inputs[0].clone(), inputs[1].clone()
        with warnings.catch_warnings(action="ignore", category=FusionWarning):
            found.append([function(x, attended, [*weights, torch.rand(32)]), x, attended, *weights])
    for actual, expected in zip(*found, strict=True):
        assert_close_in_fp32(actual, expected)
    assert (("output_mlp", "cpu") in ran.launches) == fuses


def test_complex_pairs_times_a_real_table_are_not_rope(ran):
    def scaled(x, cos, sin):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * cos).flatten(3)

    ids, positions = torch.tensor([[3, 4], [5, 6]]), torch.arange(2)
    with pytest.warns(FusionWarning, match="do not come from RoPE"):
        actual = torch.compile(Decoder(layers=1, rope=scaled), backend="pypto")(ids, positions)
    assert_close_in_fp32(actual, Decoder(layers=1, rope=scaled)(ids, positions))
    assert ("paged_attention", "cpu") in ran.launches


def test_a_match_that_its_op_refuses_gives_way_to_smaller_ones(ran):
    def norm(x, weight):
        return F.rms_norm(x, weight.shape, weight, -1e-9)

    ids, positions = torch.tensor([[3], [5]]), torch.arange(1)
    with pytest.warns(FusionWarning, match="decode_layer: eps must be finite and not negative"):
        actual = torch.compile(Decoder(layers=1, norm=norm), backend="pypto")(ids, positions)
    assert_close_in_fp32(actual, Decoder(layers=1, norm=norm)(ids, positions))
    assert ("paged_attention", "cpu") in ran.launches
