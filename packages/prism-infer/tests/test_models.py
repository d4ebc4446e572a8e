"""Presets as models, and the routes beside the completions."""

import httpx
import openai
import pytest

from prism_infer import Preset
from prism_infer.policy.storage import save_preset
from servers import serve
from tiny import make_policy

HI = [{"role": "user", "content": "hi"}]
ASK = {"messages": HI, "max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    make_policy().save_pretrained(folder := tmp_path_factory.mktemp("policy"))
    save_preset(folder, "strict", Preset(weights={"a": 3, "b": 1}, gamma=0.3, strength=2))
    with serve(folder, "--served-model-name", "org/x", "--api-key", "none") as running:
        yield running


def test_presets_are_listed_and_retrieved(server):
    models = server.client().models
    assert [model.id for model in models.list()] == ["org/x", "org/x:strict"]
    assert models.retrieve("org/x:strict").parent == "org/x"
    with pytest.raises(openai.NotFoundError):
        models.retrieve("other")


def test_a_preset_is_chosen_in_model_and_the_reply_says_what_it_used(server):
    chat = server.client().chat.completions
    strict, bare, usual = (chat.create(model=model, **ASK) for model in ("org/x:strict", "strict", "gpt-4o"))
    (expected,) = make_policy().generate(["hi"], {"a": 3, "b": 1}, gamma=0.3, strength=2, max_new_tokens=12)
    assert strict.choices[0].message.content == bare.choices[0].message.content == expected.text
    assert strict.prism == {"preset": "strict", "weights": {"a": 0.75, "b": 0.25}, "gamma": 0.3, "strength": 2}
    assert (bare.model, usual.model, usual.prism["weights"]) == ("org/x:strict", "org/x", {"a": 0.5, "b": 0.5})
    assert next(chat.create(model="strict", stream=True, **ASK)).prism == strict.prism


@pytest.mark.parametrize("model", ["strcit", "Strict", "org/x:loose"])
def test_a_mistyped_preset_never_gets_the_default_weights(server, model):
    with pytest.raises(openai.NotFoundError, match="org/x:strict"):
        server.client().chat.completions.create(model=model, **ASK)


def test_a_preset_takes_no_other_weights(server):
    with pytest.raises(openai.BadRequestError, match="has its own weights"):
        server.client().chat.completions.create(model="strict", extra_body={"weights": {"a": 1, "b": 0}}, **ASK)


def test_fields_that_cannot_change_the_reply_are_accepted(server):
    chat, inert = server.client().chat.completions, {"min_p": 0, "min_tokens": 0, "prompt_cache_retention": "24h"}
    inert |= {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low", "logit_bias": {}}
    assert chat.create(model="m", extra_body=inert, **ASK).choices == chat.create(model="m", **ASK).choices


def test_tokenize_and_back(server):
    def post(route, key="none", **body):
        return httpx.post(f"{server.url}/{route}", json=body, headers={"Authorization": f"Bearer {key}"})

    chat = post("tokenize", messages=HI).json()
    assert chat["count"] == server.client().chat.completions.create(model="m", **ASK).usage.prompt_tokens
    assert post("detokenize", tokens=chat["tokens"]).json() == {"prompt": "<s>u:hi</s>a:"}
    assert post("tokenize", prompt="é").json()["count"] == 3
    codes = [post("tokenize").status_code, post("detokenize", tokens=[-1]).status_code]
    assert [*codes, post("tokenize", key="wrong", prompt="a").status_code] == [400, 400, 401]
