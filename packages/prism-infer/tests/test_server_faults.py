"""One client or one failure harms no other, and the server says what is true."""

import json
import socket

import httpx
import pytest
import torch

from prism_infer import Policy
from servers import serve
from tiny import TOOLS, make_policy, make_tokenizer, reciting_model, sentencepiece_tokenizer

HI = [{"role": "user", "content": "hi"}]


def save_reciting_policy(folder, tokenizer, pieces):
    Policy.from_model(reciting_model(tokenizer, pieces), tokenizer, ["a"]).save_pretrained(folder)
    return folder


def complete(server, prompt, **options):
    return httpx.post(f"{server.url}/v1/completions", json={"prompt": prompt, "temperature": 0} | options, timeout=60)


def test_log_probs_have_each_tokens_own_bytes_and_spaces(tmp_path):
    pieces = ["▁P", *(f"<0x{byte:02X}>" for byte in "😀".encode()), "<0xE2>", "▁a"]
    with serve(save_reciting_policy(tmp_path, sentencepiece_tokenizer(), pieces)) as server:
        assert complete(server, "Go to").json()["choices"][0]["text"] == " P😀� a"
        options = {"model": "m", "messages": HI, "temperature": 0, "logprobs": True, "top_logprobs": 1}
        (choice,) = server.client().chat.completions.create(**options).choices
        chunks = list(server.client().chat.completions.create(**options, stream=True))
    assert choice.message.content == "".join(chunk.choices[0].delta.content for chunk in chunks) == "P😀� a"
    entries = choice.logprobs.content[:6]
    assert [entry.bytes for entry in entries] == [[32, 80], *([byte] for byte in "😀".encode()), [0xE2]]
    assert all((e.token, e.bytes) == (e.top_logprobs[0].token, e.top_logprobs[0].bytes) for e in entries)


def block(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("opened", [False, True])
def test_tool_calls_are_those_after_the_thought(tmp_path, opened):
    thought = f"{'' if opened else '<think>'}Use <tool_call>? Maybe {block('draft')} No.</think>"
    tokenizer = make_tokenizer("{{ tools | tojson }}{{ messages[0].content }}" + "<think>" * opened)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool_call>"]})
    calls = block("write", text="</tool_call> <tool_call>") + "\n" + block("now")
    with serve(save_reciting_policy(tmp_path, tokenizer, [thought, "<tool_call>", calls[11:]])) as server:
        chat, options = (
            server.client().chat.completions,
            {"model": "m", "messages": HI, "tools": TOOLS, "temperature": 0},
        )
        with chat.stream(**options) as stream:
            streamed = stream.get_final_completion()
        unfinished = chat.create(**options, stop="No.").choices[0].message
        for message in (reply.choices[0].message for reply in (streamed, chat.create(**options))):
            found = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
            assert message.reasoning_content == thought.removeprefix("<think>").removesuffix("</think>")
            assert (message.content or None, found) == (
                None,
                [("write", {"text": "</tool_call> <tool_call>"}), ("now", {})],
            )
        whole = chat.create(**options, parallel_tool_calls=False, extra_body={"separate_reasoning": False}).choices[0]
    assert (whole.message.content, len(whole.message.tool_calls)) == (thought, 1)
    assert not unfinished.tool_calls and "draft" in unfinished.reasoning


def test_a_failing_request_fails_alone_and_the_log_has_its_cause(tmp_path):
    policy = make_policy(max_position_embeddings=4096)
    policy.model.get_input_embeddings().weight[258] = torch.nan
    policy.model.lm_head.weight[258] = 0
    policy.save_pretrained(tmp_path)
    with serve(tmp_path) as server:
        options = {
            "model": "m",
            "prompt": [5],
            "max_tokens": 1500,
            "temperature": 0,
            "extra_body": {"ignore_eos": True},
        }
        other = server.client().completions.create(**options, stream=True)
        next(other)
        assert complete(server, [258]).status_code == 500
        assert list(other)[-1].choices[0].finish_reason == "length"
        assert httpx.get(f"{server.url}/health").is_success and "logits are not finite" in server.log.read_text()


def test_health_fails_when_every_request_does(tmp_path):
    policy = make_policy()
    policy.offsets.fill_(3e38)  # finite, until a layer squares it
    policy.config = policy.config.model_copy(update={"prefix_scale": 10.0})
    policy.save_pretrained(tmp_path)
    with serve(tmp_path) as server:
        assert complete(server, "hi").status_code == 500
        assert complete(server, "hi").status_code == 500
        assert httpx.get(f"{server.url}/health").status_code == 503


def test_a_client_that_stops_reading_holds_no_place_once_its_replies_end(tmp_path):
    make_policy().save_pretrained(tmp_path)
    body = {"messages": HI, "stream": True, "n": 64, "max_tokens": 100, "ignore_eos": True}
    content = json.dumps(body | {"logprobs": True, "top_logprobs": 20})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: "
    with serve(tmp_path, "--max-queue", "0") as server, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        stalled.sendall(f"{head}{len(content)}\r\n\r\n{content}".encode())
        server.wait_for(lambda: server.metric("prism_completions_total") == 64)
        assert complete(server, "hi").status_code == 200
