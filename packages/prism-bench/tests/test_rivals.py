import pytest
import torch

from prism_bench.rivals import Ensemble, soup
from prism_infer import Policy, Sampling
from tiny import make_model, make_tokenizer

SHARES = [0.7, 0.3]


def two_policies(kind):
    models = [make_model(kind), make_model(kind)]
    generator = torch.Generator().manual_seed(1)
    for parameter in models[1].parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return [Policy.from_model(model, make_tokenizer()) for model in models]


@pytest.mark.parametrize("kind", ["llama", "qwen2"])  # the second ties its head to its embeddings
def test_a_soup_is_the_weighted_mean_of_the_parameters(kind):
    first, second = (policy.model.state_dict() for policy in two_policies(kind))
    expected = {name: 0.7 * first[name] + 0.3 * second[name] for name in first}
    torch.testing.assert_close(dict(soup(two_policies(kind), SHARES).model.state_dict()), expected)


@pytest.mark.parametrize("kind", ["llama", "falcon"])  # one for each kind of cache
def test_an_ensemble_samples_from_the_weighted_product_of_its_models(kind):
    policies = two_policies(kind)
    prompts = ["a", "a", "a longer prompt than the others", "b", "c"]  # more than a batch
    requests = policies[0].requests(prompts, Sampling(max_new_tokens=6, temperature=0.8, seed=0))
    completions = list(Ensemble(policies, SHARES, max_batch_size=3).in_order(requests))
    for request, completion in zip(requests, completions, strict=True):
        ids, count = torch.tensor([[*request.prompt_ids, *completion.token_ids[:-1]]]), len(completion.token_ids)
        first, second = (policy.model(ids).logits[0, -count:].log_softmax(-1) for policy in two_policies(kind))
        expected = ((0.7 * first + 0.3 * second) / 0.8).log_softmax(-1)[range(count), completion.token_ids]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
