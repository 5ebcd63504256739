import torch

from torch_pypto._ops.selection import margins, top


def test_margins_tell_a_near_tie_from_a_clear_choice_and_from_no_choice():
    scores = torch.tensor([[3, 1, 1.001, 0], [3, 0, 2, 0], [1, -torch.inf, -torch.inf, -torch.inf]])
    with margins(3) as margin:
        assert top(scores, 2).tolist() == [[0, 2], [0, 2], [0, -1]]
    assert margin[0] < 1e-3 and 1 < margin[1] < 2 and margin[2].isinf()
