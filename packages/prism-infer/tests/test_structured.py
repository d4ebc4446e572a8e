"""Constrained replies from a real server, through real clients, with a random model that knows no JSON."""

import json
from typing import Literal

import httpx
import openai
import pytest
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from prism_infer import Policy, Sampling
from servers import serve
from tiny import make_model, make_policy, make_tokenizer, published_template, sentencepiece_tokenizer

HI = [{"role": "user", "content": "hi"}]


class Place(BaseModel):
    name: str = Field(max_length=12)
    kind: Literal["town", "lake"]


class Trip(BaseModel):
    """Plan a trip."""

    stops: list[Place] = Field(min_length=1, max_length=2)
    days: int = Field(ge=1, le=30)
    by_train: bool


TRIP = openai.pydantic_function_tool(Trip)
NOW = {"type": "function", "function": {"name": "now"}}
AS_TRIP = {"type": "json_schema", "json_schema": {"name": "Trip", "schema": Trip.model_json_schema()}}


def random_policy(tokenizer):
    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=8192, initializer_range=0.05)
    return Policy.from_model(model, tokenizer, ["a", "b"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    policy = make_policy(max_position_embeddings=8192, initializer_range=0.05)
    policy.save_pretrained(folder := tmp_path_factory.mktemp("policy"))
    with serve(folder, "--max-model-len", "8192") as running:
        yield running


@pytest.mark.parametrize("seed", range(3))
def test_parse(server, seed):
    options = {
        "model": "m",
        "messages": HI,
        "seed": seed,
        "n": 2,
        "extra_body": {"weights": {"a": 1, "b": 0}, "gamma": 2},
    }
    choices = server.client().chat.completions.parse(response_format=Trip, **options).choices
    assert all(isinstance(choice.message.parsed, Trip) for choice in choices)


def test_json_mode_streams_an_object(server):
    options = {"model": "m", "messages": HI, "seed": 0, "logit_bias": {str(make_tokenizer().vocab['"']): 3}}
    chunks = server.client().chat.completions.create(response_format={"type": "json_object"}, stream=True, **options)
    assert isinstance(json.loads("".join(chunk.choices[0].delta.content for chunk in chunks)), dict)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Trip"}}])
@pytest.mark.parametrize("parallel", [True, False])
def test_forced_calls(server, choice, parallel):
    options = {"model": "m", "messages": HI, "tools": [TRIP, NOW], "seed": 0, "n": 8, "parallel_tool_calls": parallel}
    choices = server.client().chat.completions.create(tool_choice=choice, **options).choices
    calls = [call.function for choice in choices for call in choice.message.tool_calls]
    assert {(choice.finish_reason, choice.message.content) for choice in choices} == {("tool_calls", None)}
    assert {call.name for call in calls} == ({"Trip", "now"} if choice == "required" else {"Trip"})
    assert all(
        call.arguments == "{}" if call.name == "now" else Trip.model_validate_json(call.arguments) for call in calls
    )
    assert (len(calls) > 8) == (parallel and choice == "required")


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchains_structured_output(server, method):
    """JSON mode sends no schema, so all that it can promise is an object."""
    quotes = {make_tokenizer().vocab['"']: 3}  # or a random model's strings run to hundreds of tokens
    chat = ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", model="m", seed=1, logit_bias=quotes)
    schema, kind = (None, dict) if method == "json_mode" else (Trip, Trip)
    assert isinstance(chat.with_structured_output(schema, method=method).invoke("hi"), kind)


def as_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (as_schema({"type": "nonsense"}), "cannot use the schema"),
        (as_schema({"type": "string", "pattern": "("}), "cannot use the schema"),
        (as_schema({"$ref": "#/$defs/missing"}), "cannot use the schema"),
        (as_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (as_schema({"type": "integer", "minimum": 2, "maximum": 1}), "cannot use the schema"),
        (as_schema({"enum": [f"value {i}" for i in range(20000)]}), "may take 65536 bytes"),
        ({"response_format": {"type": "yaml"}}, "response_format must be"),
        ({"tools": [NOW], "tool_choice": {"type": "function", "function": {"name": "then"}}}, "not among the tools"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"tools": [NOW], "tool_choice": "required", "response_format": AS_TRIP}, "give either"),
        ({"response_format": AS_TRIP, "min_tokens": 5}, "leave min_tokens"),
    ],
)
def test_what_cannot_be_kept_to_is_refused_before_decoding(server, fields, message):
    made = server.metric("prism_completions_total")
    reply = httpx.post(f"{server.url}/v1/chat/completions", json={"messages": HI} | fields, timeout=60)
    assert (reply.status_code, server.metric("prism_completions_total")) == (400, made) and message in reply.text


def test_a_constraint_changes_no_neighbour():
    policy, options = make_policy(), {"max_new_tokens": 30, "temperature": 1, "seed": 0}
    free = policy.requests(["hi", "ho"], Sampling(**options))
    (bound,) = policy.requests(["hi"], Sampling(**options, presence_penalty=1), response_format=AS_TRIP)
    first, inside, last = policy.decode([free[0], bound, free[1]])
    assert [first.token_ids, last.token_ids] == [reply.token_ids for reply in policy.decode(free)]
    assert inside.text.startswith('{"stops": [{"name": "')


@pytest.mark.parametrize("opened", [False, True])
def test_a_thought_before_the_reply_is_free(opened):
    tokenizer = make_tokenizer("{{ messages[0].content }}" + ("<think>" if opened else "{# <think> #}:"))
    tokenizer.add_tokens(["<think>", "</think>"])
    leaning = dict(zip(tokenizer.convert_tokens_to_ids(["<think>", "</think>"]), (0 if opened else 2, 2), strict=True))
    replies = random_policy(tokenizer).generate(
        ["hi"] * 8, response_format=AS_TRIP, logit_bias=leaning, temperature=1, seed=0, max_new_tokens=900
    )
    thoughts, _, answers = zip(*(reply.text.rpartition("</think>") for reply in replies), strict=True)
    assert sum(map(bool, thoughts)) >= (8 if opened else 3) and all(map(Trip.model_validate_json, answers))


def test_sentencepiece_and_tags_that_are_special_tokens():
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool_call>", "</tool_call>"]})
    policy, options = random_policy(tokenizer), {"temperature": 1, "seed": 0, "max_new_tokens": 900}
    assert Trip.model_validate_json(policy.generate(["hi"], response_format=AS_TRIP, **options)[0].text)
    named = {"tools": [NOW], "tool_choice": NOW, "skip_special_tokens": False}
    (reply,) = policy.generate(["hi"], **named, **options)
    assert (
        reply.text.replace("parameters", "arguments") == '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    )


def test_llama_3_is_made_to_call_in_its_own_form():
    policy = random_policy(make_tokenizer(published_template("llama3_2")))
    (reply,) = policy.generate(["hi"], tools=[NOW], tool_choice="required", max_new_tokens=60)
    assert json.loads(reply.text)["name"] == "now"
