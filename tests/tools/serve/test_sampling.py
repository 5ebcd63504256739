import pytest
import torch
import transformers

from torch_pypto._tools.serve.sampling import Row, Sampling, Spread, choose


@pytest.mark.parametrize(
    "spread",
    [
        Spread(0.7),
        Spread(1.0, top_k=5),
        Spread(0.6, 20, 0.8),
        Spread(0.5, top_p=0.7),
        Spread(5.0, top_p=0.1),
        Spread(1.0, top_p=0.0),
        Spread(1.0, top_p=0.9, min_p=0.2),
    ],
)
def test_tokens_are_drawn_as_transformers_weighs_them(spread):
    scores, draws = 2 * torch.randn(1, 400, generator=torch.Generator().manual_seed(0)), 4000
    warpers = [
        transformers.TemperatureLogitsWarper(spread.temperature),
        transformers.TopKLogitsWarper(spread.top_k or 400),
        transformers.TopPLogitsWarper(spread.top_p),
        transformers.MinPLogitsWarper(spread.min_p),
    ]
    expected = transformers.LogitsProcessorList(warpers)(None, scores).softmax(1)[0]
    rows = [Row(Sampling(spread, n // 40, 0), range(n % 40)) for n in range(draws)]
    shares = choose(scores.repeat(draws, 1), rows).argmax(1).bincount(minlength=400) / draws
    assert not shares[expected == 0].any()
    order = expected.argsort()
    # Kolmogorov's bound, which a right sampler exceeds once in 1,000 times.
    assert (shares - expected)[order].cumsum(0).abs().max() < 1.95 / draws**0.5


def test_frequency_and_presence_count_the_reply_and_not_the_prompt():
    sampling = Sampling(Spread(), 0, 2, frequency_penalty=0.5, presence_penalty=0.25)
    scores = choose(torch.zeros(2, 4), [Row(sampling, [0, 1, 2], [2, 3])])
    assert scores.tolist() == [[0, 0, -1.25, -0.75], [0, 0, 0, 0]]
