import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch

from prism_infer import Policy, Preset
from prism_infer.policy.storage import save_preset, save_strength
from prism_infer.serving.tool_calls import CallReader
from servers import serve
from tiny import TOOLS, make_model, make_policy, make_tokenizer, scripted_policy

HI = [{"role": "user", "content": "hi"}]
CALL = 'On it.<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "tiny"
    make_policy(max_position_embeddings=4096).save_pretrained(folder)
    save_preset(folder, "mine", Preset(weights={"a": 1, "b": 0}, gamma=0.5))
    with serve(folder, "--max-batch-size", "16", "--max-queue", "32", "--max-body-bytes", "20000") as running:
        yield running


def post(server, body, path="chat/completions"):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return httpx.post(f"{server.url}/v1/{path}", content=content, headers={"Content-Type": "application/json"})


def test_chat_equals_the_library_streamed_or_not(server):
    (expected,) = make_policy().generate([HI], {"a": 1, "b": 0}, gamma=0.5, max_new_tokens=12, temperature=1, seed=5)
    chat, options = server.client().chat.completions, {"model": "tiny", "max_completion_tokens": 12, "seed": 5}
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    whole = chat.create(
        messages=parts, **options, logprobs=True, top_logprobs=2, store=False, extra_body={"weights": "mine"}
    )
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert [token.logprob for token in choice.logprobs.content] == pytest.approx(expected.logprobs, abs=1e-4)
    assert all(len(t.top_logprobs) == 2 and t.top_logprobs[0].logprob >= t.logprob for t in choice.logprobs.content)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8, 12)

    steering = {"weights": {"a": 2, "b": 0}, "gamma": 0.5}
    *chunks, last = chat.create(
        messages=HI, **options, stream=True, stream_options={"include_usage": True}, extra_body=steering
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason, last.usage) == (
        "assistant",
        "length",
        whole.usage,
    )
    assert [model.id for model in server.client().models.list()] == ["tiny", "tiny:mine"]


def test_completions_take_text_ids_lists_and_stops(server):
    def create(prompt, **options):
        return server.client().completions.create(
            model="tiny", prompt=prompt, **{"temperature": 0, "max_tokens": 30} | options
        )

    expected = make_policy().generate(["hi"], max_new_tokens=30)[0].text
    ids = make_policy().tokenizer("u:hi</s>a:")["input_ids"]
    assert [create(p).choices[0].text for p in ("<s>u:hi</s>a:", ids, [ids], ["u:hi</s>a:"])] == [expected] * 4
    stop = next(char for char in expected[3:] if char.isascii())
    (stopped,) = create(ids, stop=stop, logprobs=1).choices
    assert (stopped.text, stopped.finish_reason) == (expected.partition(stop)[0], "stop")
    assert (
        len(stopped.logprobs.tokens) == len(stopped.logprobs.token_logprobs) == len(stopped.logprobs.top_logprobs) > 0
    )
    several = create(["a", "b"], n=2, temperature=1, seed=0)
    assert [choice.index for choice in several.choices] == [0, 1, 2, 3] and several.usage.prompt_tokens == 4
    assert len({choice.text for choice in several.choices}) == 4


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{nope", 400, "Invalid JSON"),
        (b"[" * 9000, 400, "Invalid JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        ({"messages": []}, 400, "messages"),
        ({"messages": HI, "weights": {"a": 1}}, 400, "each of: a, b"),
        ({"messages": HI, "weights": [1, 2]}, 400, "each of: a, b"),
        ({"messages": HI, "wieghts": "mine"}, 400, "wieghts"),
        ({"messages": HI, "gamma": 1e30}, 400, "gamma"),
        ({"messages": HI, "temperature": float("nan")}, 400, "temperature"),
        ({"messages": HI, "presence_penalty": 3}, 400, "presence_penalty must be from -2 to 2"),
        ({"messages": HI, "logit_bias": {"999": 1}}, 400, "logit_bias has token ids outside"),
        ({"messages": HI, "chat_template_kwargs": {"chat_template": "x"}}, 400, "cannot set"),
        ({"messages": HI, "n": 100}, 400, "at most 48"),
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, 400, "over the limit of 4096"),
        ({"prompt": [999]}, 400, "token ids outside"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": "a", "echo": True, "logprobs": 1}, 400, "echo is not supported"),
        ({"messages": HI, "user": "x" * 30000}, 413, "20000 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(server, body, status, message):
    response = post(server, body, "completions" if "prompt" in str(body) else "chat/completions")
    assert response.status_code == status and message in response.json()["error"]["message"]


def test_a_full_queue_is_refused_and_leaving_frees_it(server):
    chat = server.client().chat.completions
    with chat.create(model="tiny", messages=HI, n=48, stream=True, extra_body={"ignore_eos": True}) as hog:
        next(hog)
        with pytest.raises(openai.RateLimitError):
            chat.create(model="tiny", messages=HI, max_tokens=1)
    server.wait_for(lambda: server.metric("prism_running") + server.metric("prism_waiting") == 0)
    assert server.metric('prism_completions_total{finish_reason="cancelled"}') >= 32
    assert chat.create(model="tiny", messages=HI, max_tokens=1).usage.completion_tokens == 1

    before = server.metric("prism_completion_tokens_total")
    with pytest.raises(openai.APITimeoutError):
        chat.create(model="tiny", messages=HI, n=32, timeout=0.3, extra_body={"ignore_eos": True})
    server.wait_for(lambda: server.metric("prism_running") + server.metric("prism_waiting") == 0)
    assert server.metric("prism_completion_tokens_total") - before < 16 * 4000


def test_2000_requests_from_32_clients(server):
    """Every tenth leaves mid-stream, and every tenth is followed by a bad one."""
    policy, client = make_policy(), server.client()
    cases = [
        (
            f"secret {i}" * (1 + i % 3),
            {"a": i % 4, "b": 1},
            {"temperature": 0.5 * (i % 3), "seed": i, "top_p": 1 - i % 2 / 10},
        )
        for i in range(97)
    ]
    alone = [
        policy.generate([prompt], weights, max_new_tokens=10, **options)[0].text for prompt, weights, options in cases
    ]

    def ask(number):
        prompt, weights, options = cases[number % 97]
        leaves, streams = number % 10 == 0, number % 2 == 0
        reply = client.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": prompt}],
            max_tokens=2000 if leaves else 10,
            stream=streams,
            extra_body={"weights": weights},
            **options,
        )
        if leaves:
            with reply:
                return bool(next(reply).choices)
        text = (
            "".join(chunk.choices[0].delta.content for chunk in reply) if streams else reply.choices[0].message.content
        )
        if number % 10 == 1:
            with pytest.raises(openai.BadRequestError):
                client.completions.create(model="tiny", prompt=[-1])
        return text == alone[number % 97]

    ended, memory = server.metric("prism_completions_total"), []
    with ThreadPoolExecutor(32) as pool:
        for start in range(0, 2000, 500):
            assert all(pool.map(ask, range(start, start + 500)))
            memory.append(server.metric("process_resident_memory_bytes") / 1e6)
    server.wait_for(lambda: server.metric("prism_completions_total") == ended + 2000)
    print("resident MB after each 500 requests:", memory)
    assert memory[-1] - memory[0] < 20
    assert "secret" not in server.log.read_text() and "Traceback" not in server.log.read_text()


def test_tools_an_api_key_and_graceful_shutdown(tmp_path):
    scripted_policy(CALL).save_pretrained(tmp_path)
    with serve(tmp_path, "--api-key", "sesame") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").models.list()
        chat, options = server.client("sesame").chat.completions, {"model": "m", "temperature": 0, "max_tokens": 99}
        assert chat.create(messages=HI, **options).choices[0].message.content == CALL
        with chat.stream(messages=HI, tools=TOOLS, **options) as stream:
            streamed = stream.get_final_completion()
        for reply in (streamed, chat.create(messages=HI, tools=TOOLS, **options)):
            message = reply.choices[0].message
            (call,) = message.tool_calls
            assert (reply.choices[0].finish_reason, message.content) == ("tool_calls", "On it.")
            assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"x": 1})
        history = [*HI, message, {"role": "tool", "tool_call_id": call.id, "content": "2"}]
        assert chat.create(messages=history, tools=TOOLS, **options).usage.prompt_tokens > reply.usage.prompt_tokens

        running = chat.create(model="m", messages=HI, max_tokens=500, stream=True, extra_body={"ignore_eos": True})
        server.process.send_signal(signal.SIGTERM)
        assert list(running)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) in (0, -signal.SIGTERM)


def test_tool_calls_one_per_line_and_broken_ones():
    content, calls = CallReader([], bare=False).split(
        '<tool_call>\n{"name": "f", "parameters": {}}\n{"name": "g", "parameters": {}}\n</tool_call>'
    )
    assert (content, [call["function"]["name"] for call in calls]) == ("", ["f", "g"])
    assert CallReader([], bare=False).split("a<tool_call>f(1)</tool_call>") == ("a<tool_call>f(1)</tool_call>", [])


def test_strength_and_an_inserted_prefix_to_the_end_of_the_context(tmp_path):
    policy = Policy.from_model(make_model("gpt2", n_positions=24), make_tokenizer(), ["a", "b"], insert_prefix=True)
    policy.offsets.normal_(generator=torch.Generator().manual_seed(0)).mul_(5)
    policy.save_pretrained(tmp_path)
    save_strength(tmp_path, 6)
    body = {"messages": HI, "weights": {"a": 1, "b": 0}, "temperature": 0, "ignore_eos": True}
    with serve(tmp_path) as server:
        replies = [post(server, body | own).json() for own in ({}, {"strength": 1})]
        assert post(server, body | {"strength": -1}).status_code == 400
        assert httpx.get(f"{server.url}/v1/models").json()["data"][0]["prism"]["strength"] == 6
    expected = policy.generate([HI] * 2, {"a": 1, "b": 0}, strength=[6, 1], max_new_tokens=15, ignore_eos=True)
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == [out.text for out in expected]
    assert expected[0].text != expected[1].text and replies[0]["usage"]["total_tokens"] == 23
