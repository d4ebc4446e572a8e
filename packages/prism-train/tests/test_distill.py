import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from prism_infer import Policy, Preset, PrismError, export
from prism_infer.policy.storage import save_preset
from prism_train import distill
from prism_train.cli import main
from prism_train.run.folder import RunFolder
from runs import DATA, train
from tiny import TEMPLATE, save_model

LOAD = """
import sys
sys.modules.update(dict.fromkeys(["prism_core", "prism_infer", "peft"]))
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": "a"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1]:].tolist())
"""


@pytest.mark.parametrize("lora_rank", [16, 0])
def test_the_student_approaches_the_mixture_and_is_a_plain_model(base_model, tmp_path, lora_rank):
    run, out = tmp_path / "run", tmp_path / "student"
    train(base_model, run, max_steps=10, max_completion_length=2, prefix_learning_rate=0.2, eval_dataset=DATA)
    flags = f"--weights low=1,even=0 --max_steps 100 --dtype float32 --learning_rate 5e-3 --lora_rank {lora_rank}"
    main(["distill", str(run), "--out", str(out), *flags.split()])
    losses = [row["loss"] for row in RunFolder(tmp_path / "student-run").metrics()]
    report = json.loads((out / "distill_report.json").read_text())
    assert losses[-1] < losses[0] / 3
    assert 0 < report["kl_per_token"] < losses[0] / 3  # against a teacher loaded afresh
    assert report["student"]["rewards"].keys() == report["teacher"]["rewards"].keys() == {"low", "even"}
    plain = subprocess.run([sys.executable, "-c", LOAD, out], capture_output=True, text=True, check=True).stdout
    assert (
        json.loads(plain)
        == Policy.from_pretrained(tmp_path / "student-run", dtype="float32")
        .generate(["a"], max_new_tokens=4)[0]
        .token_ids
    )

    assert {path.name for path in out.iterdir()} == {"distill_report.json", *os.listdir(base_model)}

    with pytest.raises(PrismError, match="coefficients was"):
        distill(run, out, weights={"low": 0, "even": 1})
    with pytest.raises(PrismError, match="not empty"):
        distill(run, base_model)


def test_the_teacher_decodes_at_the_given_strength(base_model, tmp_path):
    train(base_model, tmp_path / "run", max_steps=1)
    flags = ["--weights", "low=1,even=0", "--strength", "3", "--gamma", "0", "--num_train_epochs", "8"]
    main(["distill", f"{tmp_path}/run", "--out", f"{tmp_path}/out", *flags])
    folder = RunFolder(tmp_path / "out-run")
    assert folder.record()["identity"]["coefficients"] == [2, -1, 0] and len(folder.metrics()) == 2


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 0}, {"warm_start_steps": 1}])
def test_an_export_has_its_bases_own_config_and_tokenizer_files(tmp_path, settings):
    """As transformers 4 wrote them, which is how it and Ollama need them."""
    base, out = Path(save_model(tmp_path / "base")), tmp_path / "plain"
    config, tokenizer = (json.loads((base / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    config = {name: value for name, value in config.items() if name not in ("rope_parameters", "dtype")}
    (base / "config.json").write_text(json.dumps(config | {"rope_theta": 5e5, "torch_dtype": "bfloat16"}))
    (base / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"chat_template": TEMPLATE}))
    (base / "chat_template.jinja").unlink()
    train(str(base), tmp_path / "run", max_steps=1, **settings)
    distill(tmp_path / "run", out, max_steps=1, prompts_per_step=2, dtype="float32", progress=False)
    train(str(base), tmp_path / "blend", max_steps=1, method="blend", **settings)
    export(tmp_path / "blend", tmp_path / "exported")
    moved = base.rename(tmp_path / "moved")
    export(out, tmp_path / "distilled")  # which has those files itself
    for model in (out, tmp_path / "exported", tmp_path / "distilled"):
        assert json.loads((model / "config.json").read_text()) == config | {"rope_theta": 5e5, "torch_dtype": "float32"}
        assert (model / "tokenizer_config.json").read_text() == (moved / "tokenizer_config.json").read_text()
        assert not (model / "chat_template.jinja").exists()


def test_an_export_keeps_its_own_files_if_the_base_has_changed(tmp_path):
    train(save_model(tmp_path / "base"), tmp_path / "run", max_steps=1, lora_rank=0)
    save_model(tmp_path / "base", rms_norm_eps=0.1)
    distill(tmp_path / "run", tmp_path / "plain", max_steps=1, prompts_per_step=2, progress=False)
    assert json.loads((tmp_path / "plain/config.json").read_text())["rms_norm_eps"] == 1e-6


def test_without_weights_the_student_is_a_blend_that_follows_each_end(base_model, tmp_path):
    run, out = tmp_path / "run", tmp_path / "student"
    settings = {"max_completion_length": 2, "prefix_learning_rate": 0.2, "reward_weights": {"low": 3, "even": 1}}
    train(base_model, run, max_steps=10, eval_dataset=DATA, **settings)
    flags = "--max_steps 80 --dtype float32 --learning_rate 5e-3 --blend_learning_rate 2e-2 --strength 2"
    main(["distill", str(run), "--out", str(out), *flags.split()])
    student = Policy.from_pretrained(out)
    assert (student.config.blended, student.config.default_weights) == (("low", "even"), {"low": 0.75, "even": 0.25})

    report = json.loads((out / "distill_report.json").read_text())
    untrained = distill(
        run,
        tmp_path / "untrained",
        strength=2,
        max_steps=1,
        learning_rate=1e-9,
        blend_learning_rate=1e-9,
        progress=False,
    )
    for name in ("low", "even"):
        assert report["all_weight_on"][name]["kl_per_token"] < untrained["all_weight_on"][name]["kl_per_token"] / 2
    assert {path.name for path in out.iterdir()} == {*student.config.files, "prism_config.json", "distill_report.json"}
    with pytest.raises(PrismError, match="use prism-infer export"):
        distill(out, tmp_path / "again")
    save_preset(out, "mine", Preset(weights={"low": 1, "even": 0}, gamma=0))
    main(["distill", str(run), "--out", str(out), *flags.split()])
    assert list(Policy.from_pretrained(out).config.presets) == ["mine"]


def test_a_folder_is_written_again_only_by_the_run_that_wrote_it(base_model, tmp_path):
    run, out, settings = tmp_path / "run", tmp_path / "out", {"max_steps": 1, "prompts_per_step": 2, "progress": False}
    train(base_model, run, max_steps=1, method="gdpo")
    report = distill(run, out, **settings)
    assert not (out / "prism_config.json").exists()  # a baseline has no weights to blend
    shutil.rmtree(out)
    shutil.copytree(base_model, out)
    with pytest.raises(PrismError, match="not empty"):
        distill(run, out, **settings)
    (tmp_path / "out-run").rename(out / "run")  # as earlier releases had it
    assert distill(run, out, **settings) == report and not (tmp_path / "out-run").exists()
