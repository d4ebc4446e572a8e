"""A run's control of its prompts, and that its policy and exports go on prompting so."""

import json

import pytest
from datasets import Dataset
from transformers import AutoTokenizer

from prism_infer import Policy, PrismError, Sampling, export
from prism_train import evaluate
from runs import train, trainer
from tiny import TOOLS, make_model, make_tokenizer, published_template

SYSTEM = 'Say "{{ 1 + 1 }}" {% raw %} \\n é 😀\nand stop.'


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    make_model(max_position_embeddings=2048).save_pretrained(folder := tmp_path_factory.mktemp("qwen3"))
    make_tokenizer(published_template("qwen3")).save_pretrained(folder)
    return str(folder)


def served(run, prompt, **options):
    policy = Policy.from_pretrained(run)
    return policy.tokenizer.decode(policy.requests([prompt], Sampling(max_new_tokens=1), **options)[0].prompt_ids)


def trained_on(run, number=0):
    return run.tokenizer.decode(run.prompts.ids(number))


def test_the_policy_and_its_exports_prompt_as_the_run_did(qwen3, tmp_path):
    settings = {"system_prompt": SYSTEM, "chat_template_kwargs": {"enable_thinking": False}, "method": "blend"}
    run, chat = trainer(qwen3, tmp_path / "run", max_steps=1, **settings), [{"role": "user", "content": "a"}]
    run.train()
    options = {"add_generation_prompt": True, "tokenize": False}
    expected = AutoTokenizer.from_pretrained(qwen3).apply_chat_template(
        [{"role": "system", "content": SYSTEM}, *chat], enable_thinking=False, **options
    )
    export(tmp_path / "run", tmp_path / "plain")
    export(tmp_path / "run", tmp_path / "adapters", adapter=True)
    exported = AutoTokenizer.from_pretrained(tmp_path / "plain")
    assert trained_on(run) == served(tmp_path / "run", "a") == exported.apply_chat_template(chat, **options) == expected
    in_config = json.loads((tmp_path / "plain/tokenizer_config.json").read_text())["chat_template"]
    assert in_config == (tmp_path / "adapters/chat_template.jinja").read_text() == exported.chat_template

    own = [{"role": "system", "content": "Mine."}, *chat]
    overridden = served(tmp_path / "run", own, chat_template_kwargs={"enable_thinking": True})
    assert "Mine." in overridden and "Say" not in overridden and "</think>" not in overridden


def test_columns_override_the_settings(qwen3, tmp_path):
    other = [{"type": "function", "function": {"name": "other"}}]
    rows = [{"prompt": "a", "tools": None, "chat_template_kwargs": None}]
    rows.append({"prompt": "b", "tools": other, "chat_template_kwargs": {"enable_thinking": False}})
    run = trainer(qwen3, tmp_path, dataset=Dataset.from_list(rows), tools=TOOLS, max_steps=1)
    run.train()
    first, second = trained_on(run), trained_on(run, 1)
    assert '"f"' in first and "</think>" not in first and '"f"' not in second and "</think>" in second
    assert served(tmp_path, "a") == first and '"f"' not in served(tmp_path, "a", tool_choice="none")
    (result,) = evaluate(tmp_path, dataset=Dataset.from_list(rows))
    assert [trial.prompt_ids for trial in result.trials] == [run.prompts.ids(0), run.prompts.ids(1)]


def test_an_own_template_from_a_file(base_model, tmp_path):
    (tmp_path / "own.jinja").write_text("\ufeffQ: {{ messages[-1].content }} A:")
    train(base_model, tmp_path / "run", chat_template=str(tmp_path / "own.jinja"), max_steps=1)
    assert served(tmp_path / "run", "why?") == "Q: why? A:"


@pytest.mark.parametrize("template", ["qwen3", "llama3_2", "gemma3", "mistral_v3"])
def test_a_rendered_prompt_is_never_wrapped_again_silently(base_model, tmp_path, template):
    jinja, chat = published_template(template), [{"role": "user", "content": "a"}]
    text = make_tokenizer(jinja).apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    options = {"dataset": Dataset.from_dict({"prompt": [text]}), "chat_template": jinja, "max_steps": 1}
    with pytest.raises(PrismError, match="row 0: the prompt is already rendered"):
        trainer(base_model, tmp_path, **options)
    run = trainer(base_model, tmp_path, raw_prompts=True, **options)
    run.train()
    assert trained_on(run) == served(tmp_path, text) == "<s>" + text.removeprefix("<s>")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "never reads 'enable_thinkng'"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ({"system_prompt": "a</s>"}, "control tokens"),
        ({"system_prompt": "Be brief.", "chat_template": "{{ messages[-1].content }}"}, "cannot show a system prompt"),
        ({"chat_template": "missing.jinja"}, "is neither"),
        ({"chat_template": "{% if %}"}, "cannot render"),
        ({"system_prompt": "Be brief.", "raw_prompts": True}, "raw prompt"),
    ],
)
def test_mistakes_are_named(qwen3, tmp_path, settings, message):
    with pytest.raises(PrismError, match=message):
        trainer(qwen3, tmp_path, **settings)
