"""The paged pool: what is stored and computed once, and that none of it changes a reply."""

import logging

import pytest
import torch
from hypothesis import given, settings, strategies as st

from prism_core import token_logprobs
from prism_infer import Engine, Policy, Request, Sampling
from prism_infer.engine import paged_runner
from prism_infer.engine.blocks import BLOCK
from prism_infer.engine.shortcuts import shortcuts_for
from tiny import ARCHITECTURES, branch_logits, make_model, make_policy

TEXT = tuple(torch.randint(3, 259, (4100,), generator=torch.Generator().manual_seed(0)).tolist())
MIXTURES = [(0.6, 0.6, -0.2), (0.0, 1.0, 0.0), (1.1, 0.0, -0.1)]
POLICIES = {kind: (make_policy(kind), make_model(kind)) for kind in ("qwen3", "gemma2")}


def request(ids, new_tokens=3, mixture=MIXTURES[0], seed=0):
    return Request(tuple(ids), mixture, Sampling(max_new_tokens=new_tokens, temperature=1, seed=seed, ignore_eos=True))


def counting(engine):
    """A list that gets the number of tokens in each of its passes."""
    counts = []
    engine.policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: counts.append(len(out)))
    return counts


# A prompt is an opening of TEXT and an ending of its own, so that stems are shared wholly, in part or not at all.
ARRIVALS = st.tuples(
    st.sampled_from([0, 1, 16, 19, 35, 90]), st.sampled_from([(5,), (6, 7, 8), TEXT[200:225]]), st.integers(1, 9),
    st.sampled_from(MIXTURES), st.integers(0, 2), st.booleans(),
)  # fmt: skip


@settings(max_examples=25)
@given(st.sampled_from(list(POLICIES)), st.lists(ARRIVALS, min_size=4, max_size=9), st.sampled_from([7, 32, 512]))
def test_any_traffic_through_a_small_pool_gives_each_branch_alone(kind, arrivals, pass_tokens):
    (policy, model), sent = POLICIES[kind], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(paged_runner.PASS_TOKENS, "cpu", pass_tokens)
        entry_gb = 2 * 2 * 2 * model.config.head_dim * 4 / 1e9
        engine = Engine(policy, row_entries=160, max_batch_size=5, kv_budget_gb=260 * entry_gb)
    engine.runner._passes.pool.fill_(torch.nan)  # as memory that was never written may be
    for seed, (opening, ending, new_tokens, mixture, steps, cancelled) in enumerate(arrivals):
        if cancelled:
            given_up = engine.add(request(TEXT[: opening + 9]))
            engine.step()
            engine.cancel(given_up)
        sent.append((own := request(TEXT[:opening] + ending, new_tokens, mixture, seed), engine.add(own)))
        for _ in range(steps):
            engine.step()
    while engine.busy:
        engine.step()
    assert engine.runner.cache.blocks.in_use == 0
    for own, reply in sent:
        logits = branch_logits(model, policy.scaled_offsets, own.prompt_ids, reply.token_ids)
        mixed = torch.einsum("k,ktv->tv", torch.tensor(own.coefficients), logits)
        assert reply.logprobs == pytest.approx(token_logprobs(mixed, torch.tensor(reply.token_ids)).tolist(), abs=2e-4)


def test_a_seeded_reply_is_the_same_alone_and_in_a_busy_batch():
    policy = make_policy()
    requests = [request(TEXT[i % 3 : 20 + 7 * (i % 5)], 40, MIXTURES[i % 3], seed=i) for i in range(48)]
    alone = [policy.decode([own])[0].token_ids for own in requests[::6]]
    assert [reply.token_ids for reply in policy.decode(requests)[::6]] == alone


def test_a_prompt_is_computed_once_and_a_branch_of_weight_0_not_at_all():
    engine = Engine(make_policy(), row_entries=64)
    counts = counting(engine)
    list(engine.in_order([request(TEXT[:9], new_tokens, MIXTURES[2]) for new_tokens in (2, 3, 2)]))
    assert counts == [6 + 2 * 3, 3 * 2, 1 * 2]


def test_a_later_request_reuses_an_opening_until_the_weights_change():
    engine = Engine(make_policy(), row_entries=200)
    counts = counting(engine)
    for ids in (TEXT[:103], TEXT[:103], TEXT[:70] + TEXT[:33]):
        list(engine.in_order([request(ids, 1)]))
    engine.refresh(engine.policy)
    list(engine.in_order([request(TEXT[:103], 1)]))
    assert [count - 3 * 3 for count in counts] == [100, 0, 100 - 64, 100]


@pytest.mark.parametrize(("prompt", "samples", "new_tokens"), [(200, 4, 64), (2048, 4, 1024), (64, 8, 32)])
def test_a_group_takes_its_stem_once_and_a_tail_per_lane(prompt, samples, new_tokens):
    engine = Engine(make_policy(max_position_embeddings=4096), row_entries=6000)
    for seed in range(samples):
        engine.add(request(TEXT[:prompt], new_tokens, seed=seed))
    while engine.running < samples:
        engine.step()
    assert engine.runner.cache.blocks.in_use * BLOCK <= 1.1 * (prompt - 3 + samples * 3 * (3 + new_tokens))


def test_long_prompts_hold_a_stream_up_for_one_bounded_pass_at_a_time():
    engine = Engine(make_policy(max_position_embeddings=8192), row_entries=4200)
    stream, counts = engine.add(request([5], 500)), counting(engine)
    last = [engine.add(request([i, *TEXT[:4000]], 1)) for i in range(3)][-1]
    steps = 0
    while not last.finish_reason:
        engine.step()
        steps += 1
    assert len(stream.token_ids) == steps > 20 and max(counts) <= paged_runner.PASS_TOKENS["cpu"] + 3 * 3


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral"])
def test_these_models_are_decoded_by_the_joined_layers_and_still_save(kind, tmp_path):
    policy = make_policy(kind, **({"sliding_window": 3} if kind == "mistral" else {}))
    expected = policy.generate(["hi"], max_new_tokens=5)[0].token_ids
    assert shortcuts_for(policy).lean and kind in ARCHITECTURES
    policy.save_pretrained(tmp_path)
    assert Policy.from_pretrained(tmp_path, dtype="float32").generate(["hi"], max_new_tokens=5)[0].token_ids == expected


def test_a_shortcut_that_gives_other_results_is_named_and_not_taken(caplog):
    policy = make_policy()
    policy.model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: -output)
    with caplog.at_level(logging.WARNING):
        assert not shortcuts_for(policy).lean
    assert "without the joined layers" in caplog.text and "results differ" in caplog.text
