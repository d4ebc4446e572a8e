import pytest
import torch

from prism_core import token_logprobs
from prism_infer import Engine, Policy, PrismError, Request, Sampling
from prism_infer.model import packed_attention
from prism_infer.model.features import folds, project
from prism_infer.model.packed_forward import packed_forward
from prism_infer.model.packing import Group, pack
from prism_infer.model.rows import rows_forward
from tiny import ARCHITECTURES, branch_logits, make_model, make_policy, make_tokenizer

PROMPTS = [(5,), (7, 2, 9), (1, 40, 41, 2, 43, 44, 45, 46, 47)]
WEIGHTS = [({"a": 1, "b": 3}, 0.3), ({"a": 0, "b": 1}, 0.0), ({"a": 1, "b": 0}, 0.1)]


def mixed_requests(policy):
    return [
        Request(
            prompt,
            policy.config.coefficients(*weights),
            Sampling(
                max_new_tokens=3 + (5 * i + 3 * j) % 9, temperature=[0.6, 1, 1.5][j], seed=i + 9 * j, explain=True
            ),
        )
        for i, prompt in enumerate(PROMPTS)
        for j, weights in enumerate(WEIGHTS)
    ]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_untrained_policy_decodes_as_transformers(kind):
    policy, model = Policy.from_model(make_model(kind), make_tokenizer(), ["a", "b"]), make_model(kind)
    assert folds(policy.model) == (kind != "falcon")
    prompts = ["hi", "a longer prompt"]
    for prompt, out in zip(prompts, policy.generate(prompts, {"a": 3, "b": 1}, max_new_tokens=20), strict=True):
        ids = policy.tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        expected = model.generate(torch.tensor([ids["input_ids"]]), max_new_tokens=20, do_sample=False)
        assert out.token_ids == expected[0, len(ids["input_ids"]) :].tolist()


@pytest.mark.parametrize("batch", [1, 4, 9])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_decoder_equals_each_branch_alone(kind, batch):
    policy, model = make_policy(kind), make_model(kind)
    requests = mixed_requests(policy)
    for request, out in zip(requests, policy.decode(requests, max_batch_size=batch), strict=True):
        logits = branch_logits(model, policy.scaled_offsets, request.prompt_ids, out.token_ids)
        tokens, temperature = torch.tensor(out.token_ids), request.sampling.temperature
        expected = token_logprobs(
            torch.einsum("k,ktv->tv", torch.tensor(request.coefficients), logits), tokens, temperature=temperature
        )
        assert out.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        lanes = [branch for branch, factor in enumerate(request.coefficients) if factor]
        assert list(out.branch_logprobs[0]) == [["a", "b", "negative"][lane] for lane in lanes]
        for lane, name in zip(lanes, out.branch_logprobs[0], strict=True):
            expected = token_logprobs(logits[lane], tokens, temperature=temperature)
            assert [step[name] for step in out.branch_logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("row_queries", [512, 5])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "falcon"])
def test_training_pass_equals_each_branch_alone(kind, row_queries, monkeypatch):
    monkeypatch.setattr(packed_attention, "ROW_QUERIES", row_queries)
    monkeypatch.setitem(packed_attention.MASK_ENTRIES, "cpu", 200 * row_queries)
    policy, model = make_policy(kind), make_model(kind)
    groups = [
        Group(prompt, [[9], list(range(3, 60)), [4, 2], list(range(50, 90))]) for prompt in (*PROMPTS, range(200))
    ]
    expected = torch.cat(
        [branch_logits(model, policy.scaled_offsets, g.prompt_ids, ids) for g in groups for ids in g.completions], 1
    )
    if folds(policy.model):
        packing = pack(groups, policy.config.prefix_length, torch.device("cpu"))
        first, stems = packed_forward(policy.model, packing, policy.scaled_offsets[:2], keep=True)
        last, _ = packed_forward(policy.model, packing, policy.scaled_offsets[2:], stems=stems)
        features = torch.cat([first, last])
    else:
        features = rows_forward(policy.model, groups, policy.scaled_offsets)
    torch.testing.assert_close(project(policy.model, features), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "falcon"])
def test_late_arrivals_and_cancellation_change_no_other_request(kind):
    policy = make_policy(kind)
    requests = mixed_requests(policy)
    engine, completions = Engine(policy, row_entries=64, max_batch_size=3), []
    for request in requests:
        completions.append(engine.add(request))
        engine.step()
        if len(completions) == 2:
            engine.cancel(completions[0])
    engine.cancel(completions[-1])
    while engine.busy:
        engine.step()
    assert (completions[0].finish_reason, len(completions[0].token_ids)) == ("cancelled", 2)
    assert (completions[-1].finish_reason, completions[-1].token_ids) == ("cancelled", [])
    assert [c.token_ids for c in completions[1:-1]] == [policy.decode([r])[0].token_ids for r in requests[1:-1]]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "falcon"])
@pytest.mark.parametrize("when", ["prompt", "reply"])
def test_a_request_whose_logits_are_not_finite_fails_alone_and_leaves_nothing_behind(kind, when):
    policy = make_policy(kind, tie_word_embeddings=False)
    broken = Request((41, *range(60, 80)), (0.5, 0.5, 0), Sampling(max_new_tokens=5))
    sound = [Request(ids, (0.5, 0.5, 0), Sampling(max_new_tokens=6)) for ids in ((5,), (7, 8), (9, 10, 11, 12))]
    expected = [completion.token_ids for completion in policy.decode(sound)]
    poison = 41 if when == "prompt" else policy.decode([broken])[0].token_ids[1]
    policy.model.get_input_embeddings().weight[poison] = torch.nan
    engine = Engine(policy, row_entries=64, max_batch_size=3)
    failed, *others = map(engine.add, [broken, *sound])
    while engine.busy:
        engine.step()
    assert (failed.finish_reason, [completion.token_ids for completion in others]) == ("error", expected)
    with pytest.raises(PrismError, match="not finite"):
        policy.decode([*sound, broken])


def test_a_prompt_that_raises_fails_alone():
    policy = make_policy()
    requests = mixed_requests(policy)
    expected = [completion.token_ids for completion in policy.decode(requests[:6])]

    def run_out(_, inputs):
        if (inputs[0] == 47).any():
            raise MemoryError

    policy.model.get_input_embeddings().register_forward_pre_hook(run_out)
    engine = Engine(policy, row_entries=64)
    completions = [engine.add(requests[0])]
    engine.step()
    completions += map(engine.add, requests[1:7])
    while engine.busy:
        engine.step()
    assert [c.token_ids for c in completions[:6]] == expected and isinstance(completions[6].error, MemoryError)


def test_kv_budget_bounds_the_batch():
    policy, row_gb = make_policy(), 2 * 2 * 2 * 8 * 4 * 100 / 1e9
    assert Engine(policy, row_entries=100, kv_budget_gb=3.5 * row_gb).longest_rows == 3
    with pytest.raises(PrismError, match="over the budget"):
        Engine(policy, row_entries=100, kv_budget_gb=row_gb / 2)
    with pytest.raises(PrismError, match="KV entries"):
        Engine(policy, row_entries=10).add(Request((5,), (1, 0, 0), Sampling(max_new_tokens=10)))


def test_every_stop_id_is_honoured_even_in_the_last_slot():
    tokens = make_policy().generate(["x"], max_new_tokens=6)[0].token_ids
    assert tokens[2] not in tokens[:2]
    policy = make_policy(eos_token_id=tokens[2])
    assert policy.config.stop_token_ids == (2, tokens[2])
    for limit, reason in [(6, "stop"), (3, "stop"), (2, "length")]:
        out = policy.generate(["x"], max_new_tokens=limit)[0]
        assert (out.token_ids, out.finish_reason) == (tokens[: min(limit, 3)], reason)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "falcon"])
def test_an_inserted_prefix_follows_the_prompt(kind, tmp_path):
    policy = Policy.from_model(make_model(kind), make_tokenizer(), ["a", "b"], insert_prefix=True)
    policy.offsets.normal_()
    policy.save_pretrained(tmp_path)
    policy, (newline,) = Policy.from_pretrained(tmp_path, dtype="float32"), make_tokenizer()("\n")["input_ids"][1:]
    requests = mixed_requests(policy)
    for request, out in zip(requests, policy.decode(requests), strict=True):
        logits = branch_logits(make_model(kind), policy.scaled_offsets, [*request.prompt_ids, newline], out.token_ids)
        mixture = torch.einsum("k,ktv->tv", torch.tensor(request.coefficients), logits)
        expected = token_logprobs(mixture, torch.tensor(out.token_ids), temperature=request.sampling.temperature)
        assert out.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_an_inserted_prefix_counts_against_the_context():
    policy = Policy.from_model(make_model("gpt2", n_positions=16), make_tokenizer(), ["a"], insert_prefix=True)
    assert len(policy.generate(["hi"], max_new_tokens=7, ignore_eos=True)[0].token_ids) == 7
    with pytest.raises(PrismError, match="over the limit of 15"):
        policy.generate(["hi"], max_new_tokens=8)
