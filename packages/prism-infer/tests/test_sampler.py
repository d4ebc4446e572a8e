import pytest
import torch
from scipy import stats

from prism_infer import Request, Sampling
from prism_infer.engine.sampler import draw_tokens
from prism_infer.engine.work import Logits, Row
from tiny import make_policy

POLICY = make_policy()
PLACES = [3, 700, 701, 2999]  # on three shelves, the last of them partial
LOGITS = torch.full((3000,), -torch.inf).index_put((torch.tensor(PLACES),), torch.tensor([0.5, 0.3, 0.15, 0.05]).log())


def draw(logits, settings, positions=None):
    rows = [Row(Request((1,), (1, 0, 0), sampling), POLICY) for sampling in settings]
    for row, position in zip(rows, positions or [], strict=False):
        row.completion.token_ids = [0] * position
    return draw_tokens(Logits(logits.expand(len(rows), -1), {}), rows)


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.85}, [0.526, 0.316, 0.158, 0]),
        ({"top_k": 3, "top_p": 0.82}, [0.625, 0.375, 0, 0]),  # of what top-k leaves, as in transformers
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
    ],
)
def test_samples_follow_the_distribution(settings, expected, varied):
    count, seeded = 3000, varied == "seed"
    samplings = [Sampling(**{"temperature": 1, "seed": i * seeded} | settings) for i in range(count)]
    tokens = [drawn.token for drawn in draw(LOGITS, samplings, None if seeded else range(count))]
    shares = [tokens.count(place) / count for place in PLACES]
    assert shares == pytest.approx(expected, abs=0.025) and [s > 0 for s in shares] == [e > 0 for e in expected]


def test_a_wide_distribution_passes_a_chi_squared_test():
    logits = 0.5 * torch.randn(600, generator=torch.Generator().manual_seed(0))
    tokens = torch.tensor([d.token for d in draw(logits, [Sampling(temperature=1, seed=i) for i in range(30000)])])
    assert stats.chisquare(tokens.bincount(minlength=600), 30000 * logits.double().softmax(0)).pvalue > 0.01


def test_top_p_reaches_past_the_likely_tokens():
    logits = -torch.arange(3000) / 1e4
    last = int((logits.softmax(0).cumsum(0) < 0.7).sum())
    tokens = [d.token for d in draw(logits, [Sampling(temperature=1, top_p=0.7, seed=i) for i in range(1000)])]
    assert 1024 < last - 30 < max(tokens) <= last


def test_a_row_draws_the_same_beside_any_others():
    logits, options = torch.randn(3000), [{"top_k": 5}, {"top_p": 0.5}, {"temperature": 0}, {"top_logprobs": 2}, {}]
    settings = [Sampling(**{"temperature": 0.7, "seed": i} | own) for i, own in enumerate(4 * options)]
    together = draw(logits, settings)
    assert together == [draw(logits, [sampling])[0] for sampling in settings]
    assert together[2].token == logits.argmax() and list(together[3].top_logprobs) == logits.topk(2).indices.tolist()


@pytest.mark.parametrize(
    ("settings", "token"),
    [
        ({}, 5),
        ({"presence_penalty": 0.4}, 5),  # 3.0 − 0.4 still beats 2.5, however often it came
        ({"frequency_penalty": 0.4}, 1),
        ({"repetition_penalty": 1.5}, 2),  # which also holds back 1, the prompt's token
        ({"logit_bias": {7: 100}}, 7),
        ({"logit_bias": {2: 9}, "min_tokens": 2}, 2),
        ({"logit_bias": {2: 9}, "min_tokens": 3}, 5),  # 2 ends the reply
        ({"temperature": 1, "min_p": 0.7, "seed": 3}, 5),
    ],
)
def test_penalties_and_bans_change_the_choice_and_not_its_logprob(settings, token):
    logits = torch.tensor([[0, 2.5, 2.1, 0, 0, 3.0, 0, -1]])
    rows = [Row(Request((1,), (1, 0, 0), Sampling(**settings)), POLICY) for _ in range(20)]
    for index, row in enumerate(rows):
        row.completion.token_ids, row.seed = [5, 5], index
    for drawn in draw_tokens(Logits(logits.expand(20, -1), {}), rows):
        assert (drawn.token, drawn.logprob) == (token, pytest.approx(logits.log_softmax(1)[0, token].item()))
