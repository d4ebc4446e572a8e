import json
import subprocess
import sys
from pathlib import Path

import pytest

from prism_infer import Policy, PrismError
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
    flags = f"--weights low=1,even=0 --max_steps 60 --dtype float32 --learning_rate 5e-3 --lora_rank {lora_rank}"
    main(["distill", str(run), "--out", str(out), *flags.split()])
    losses = [row["loss"] for row in RunFolder(out / "run").metrics()]
    report = json.loads((out / "distill_report.json").read_text())
    assert losses[-1] < losses[0] / 3
    assert 0 < report["kl_per_token"] < losses[0] / 3  # against a teacher loaded afresh
    assert report["student"]["rewards"].keys() == report["teacher"]["rewards"].keys() == {"low", "even"}
    plain = subprocess.run([sys.executable, "-c", LOAD, out], capture_output=True, text=True, check=True).stdout
    assert (
        json.loads(plain)
        == Policy.from_pretrained(out / "run", dtype="float32").generate(["a"], max_new_tokens=4)[0].token_ids
    )

    with pytest.raises(PrismError, match="coefficients was"):
        distill(run, out, weights={"low": 0, "even": 1})
    with pytest.raises(PrismError, match="not empty"):
        distill(run, base_model)


def test_the_teacher_decodes_at_the_given_strength(base_model, tmp_path):
    train(base_model, tmp_path / "run", max_steps=1)
    flags = ["--weights", "low=1,even=0", "--strength", "3", "--gamma", "0", "--num_train_epochs", "8"]
    main(["distill", f"{tmp_path}/run", "--out", f"{tmp_path}/out", *flags])
    folder = RunFolder(tmp_path / "out/run")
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
    assert json.loads((out / "config.json").read_text()) == config | {"rope_theta": 5e5, "torch_dtype": "float32"}
    assert (out / "tokenizer_config.json").read_text() == (base / "tokenizer_config.json").read_text()
    assert not (out / "chat_template.jinja").exists()


def test_an_export_keeps_its_own_files_if_the_base_has_changed(tmp_path):
    train(save_model(tmp_path / "base"), tmp_path / "run", max_steps=1, lora_rank=0)
    save_model(tmp_path / "base", rms_norm_eps=0.1)
    distill(tmp_path / "run", tmp_path / "plain", max_steps=1, prompts_per_step=2, progress=False)
    assert json.loads((tmp_path / "plain/config.json").read_text())["rms_norm_eps"] == 1e-6
