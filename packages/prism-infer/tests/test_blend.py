"""Decoding a blend policy, with each request at its own weights."""

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

from blends import DEFAULT, blended_weights, make_blend, plain_logprobs
from prism_infer import Policy, PrismError, Sampling
from servers import serve
from tiny import ARCHITECTURES, make_model

WEIGHTS = [{"a": 1, "b": 0, "c": 0}, DEFAULT, {"a": 0.1, "b": 0.2, "c": 0.7}]


def mixed_requests(policy):
    """The same prompts at several weights, which therefore must not share their keys."""
    cases = [(prompt, weights) for prompt in ("hi", "a longer prompt") for weights in WEIGHTS]
    return [
        policy.requests([prompt], Sampling(max_new_tokens=3 + 5 * i % 7, temperature=1, seed=i), weights=weights)[0]
        for i, (prompt, weights) in enumerate(cases)
    ]


@pytest.mark.parametrize("batch", [1, 4, 6])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_request_gets_the_model_of_its_weights(kind, batch):
    policy, model = make_blend(kind), make_model(kind)
    requests = mixed_requests(policy)
    for weights, request, reply in zip(
        2 * WEIGHTS, requests, policy.decode(requests, max_batch_size=batch), strict=True
    ):
        scales = [weights[name] - DEFAULT[name] for name in DEFAULT]
        blended = blended_weights(model, policy.reward_adapters.layers, scales)
        expected = plain_logprobs(model, request.prompt_ids, reply.token_ids, blended)
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    ids = torch.arange(9)[None]
    torch.testing.assert_close(policy.model(ids).logits, model(ids).logits)  # it stays the default weights' model


def test_coefficients_are_the_stretched_weights_and_a_request_has_one_lane():
    policy = make_blend()
    assert policy.config.coefficients({"a": 2, "b": 0, "c": 0}, strength=2) == (1.5, -0.25, -0.25)
    (request,) = policy.requests(["hi"], Sampling(max_new_tokens=10))
    assert request.cache_entries(policy.config) == len(request.prompt_ids) + 10
    with pytest.raises(PrismError, match="no negative branch"):
        policy.generate(["hi"], gamma=0.1)


@pytest.mark.parametrize("damage", ["rank", "nan", "name"])
def test_damaged_adapters_are_refused(tmp_path, damage):
    make_blend().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "blend.safetensors")
    damaged = {
        "rank": {name: x[:4] if name.endswith("down") else x[:, :4].contiguous() for name, x in tensors.items()},
        "nan": {name: x * torch.nan for name, x in tensors.items()},
        "name": {name.replace("layers.1", "layers.7"): x for name, x in tensors.items()},
    }
    save_file(damaged[damage], tmp_path / "blend.safetensors")
    with pytest.raises(PrismError, match=r"blend\.safetensors is damaged"):
        Policy.from_pretrained(tmp_path)


def test_the_server_steers_it_and_no_client_can_turn_off_what_is_always_on(tmp_path):
    policy = make_blend()
    policy.config = policy.config.model_copy(update={"always_on": {"format": 0.25}})
    policy.save_pretrained(tmp_path)
    with serve(tmp_path) as server:

        def ask(weights):
            body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 12, "temperature": 0}
            return httpx.post(f"{server.url}/v1/chat/completions", json=body | {"weights": weights}, timeout=60)

        replies = [ask(weights).json()["choices"][0]["message"]["content"] for weights in WEIGHTS]
        refused, about = ask(DEFAULT | {"format": 0}), httpx.get(f"{server.url}/v1/models").json()["data"][0]["prism"]
    assert replies == [reply.text for reply in policy.generate(["hi"] * 3, WEIGHTS, max_new_tokens=12)]
    assert len(set(replies)) == 3 and (about["rewards"], about["always_on"]) == (["a", "b", "c"], {"format": 0.25})
    assert refused.status_code == 400 and "'format' is always on" in refused.text
