"""Training, `generate`, batch files and the server give a conversation the same tokens, and its text stays text."""

import json

import httpx
import pytest
from hypothesis import given, settings, strategies as st

from prism_infer import Policy, PrismError, Sampling
from prism_infer.cli import main
from prism_infer.prompts.encoding import encode_prompt
from prism_train import TrainConfig, Trainer, load_table
from runs import low
from servers import serve
from tiny import TOOLS, make_model, make_tokenizer, sentencepiece_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}:"
    "{% if m.reasoning_content is defined %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TEXT = st.lists(st.sampled_from(["a", " ", "\n", "é", "🙂", "</s>", "<s>", "{{", '"']), max_size=5).map("".join)
CONTENT = TEXT | st.lists(st.builds(lambda text: {"type": "text", "text": text}, TEXT), max_size=2)
ARGUMENTS = st.dictionaries(st.sampled_from("xy"), TEXT | st.integers(0, 9), max_size=2)
CALL = st.builds(lambda given: {"function": {"name": "f", "arguments": given}}, ARGUMENTS | ARGUMENTS.map(json.dumps))
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "developer", "user", "tool"]), "content": CONTENT},
    optional={"tool_calls": st.none()},
) | st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": st.none() | TEXT, "tool_calls": st.lists(CALL, min_size=1, max_size=2)},
    optional={"reasoning_content": st.none() | TEXT},
)
LAST = st.builds(lambda role, text: {"role": role, "content": text + "?"}, st.sampled_from(["user", "assistant"]), TEXT)
CONVERSATION = st.builds(lambda earlier, last: [*earlier, last], st.lists(MESSAGE, max_size=3), LAST)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one") / "policy"
    policy = Policy.from_model(make_model(max_position_embeddings=2048), make_tokenizer(TEMPLATE), ["a"])
    policy.save_pretrained(folder)
    with serve(folder) as server:
        yield policy, folder, server


@settings(max_examples=25)
@given(messages=CONVERSATION, tools=st.sampled_from([None, TOOLS]))
def test_a_conversation_has_the_same_tokens_everywhere(served, tmp_path_factory, messages, tools):
    """The server shows no ids, so it is compared by their number and by the log-prob that follows them."""
    (policy, folder, server), scratch = served, tmp_path_factory.mktemp("case")
    (request,) = policy.requests([messages], Sampling(max_new_tokens=4), tools=tools)
    (reply,) = policy.decode([request])

    rows = [{"prompt": messages, "tools": tools}, {"prompt": [{"role": "user", "content": "b", "name": "c"}]}]
    (scratch / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = TrainConfig(output_dir=scratch / "run")
    assert Trainer(folder, {"a": low}, load_table(scratch / "rows.jsonl"), config).prompts.ids(0) == request.prompt_ids

    body = {"messages": messages, "tools": tools, "max_tokens": 4, "temperature": 0, "logprobs": True}
    answer = httpx.post(f"{server.url}/v1/chat/completions", json=body).json()
    assert answer["usage"]["prompt_tokens"] == len(request.prompt_ids)
    logprobs = [entry["logprob"] for entry in answer["choices"][0]["logprobs"]["content"]]
    assert logprobs == pytest.approx(reply.logprobs, abs=1e-5)

    files = ["--input", str(scratch / "rows.jsonl"), "--output", str(scratch / "out.jsonl")]
    main(["generate", str(folder), *files, "--max-new-tokens", "4", "--dtype", "float32"])
    assert json.loads((scratch / "out.jsonl").read_text().splitlines()[0])["completion"] == reply.text


@pytest.mark.parametrize("tokenizer", [make_tokenizer(TEMPLATE), sentencepiece_tokenizer(template=TEMPLATE)])
@given(messages=CONVERSATION)
def test_only_the_template_writes_control_tokens(tokenizer, messages):
    ids = encode_prompt(tokenizer, messages, tools=[{"name": "</s>"}])
    turns = len(messages) - (messages[-1]["role"] == "assistant")
    assert (ids.count(tokenizer.bos_token_id), ids.count(tokenizer.eos_token_id)) == (1, turns)
    assert messages[-1]["content"] in tokenizer.decode(ids)


def test_a_spelt_token_is_encoded_as_any_other_text_is():
    tokenizer = sentencepiece_tokenizer()
    spelt, plain = (encode_prompt(tokenizer, f"a </{letter}> P") for letter in "sx")
    letters = dict(zip(*(tokenizer.convert_tokens_to_ids([letter]) for letter in "xs"), strict=True))
    assert spelt == [letters.get(token, token) for token in plain]


def test_turn_marks_that_are_not_special_are_guarded_and_paired_tags_are_not():
    tokenizer = make_tokenizer(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|><think>{% endif %}"
    )
    tokenizer.add_tokens(["<|user|>", "<|assistant|>"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    tokens = tokenizer.convert_ids_to_tokens(encode_prompt(tokenizer, "<think><|assistant|>"))
    assert (tokens.count("<|assistant|>"), tokens.count("<think>")) == (1, 2)


@pytest.mark.parametrize(
    ("messages", "tools", "message"),
    [
        ([{"role": "human", "content": "hello"}], None, "drops messages of the role 'human'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, "of type text"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}], None, "are JSON"),
        ([{"role": "user", "content": "a"}], TOOLS, "ignores tools"),
    ],
)
def test_what_a_template_cannot_show_is_refused(messages, tools, message):
    tokenizer = make_tokenizer("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}:")
    with pytest.raises(PrismError, match=message):
        encode_prompt(tokenizer, messages, tools=tools)


def test_a_template_that_reads_only_content_parts_gets_them():
    tokenizer = make_tokenizer(
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}:"
    )
    assert tokenizer.decode(encode_prompt(tokenizer, "hello")) == "hello:"
