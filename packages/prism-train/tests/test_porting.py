"""Jobs as TRL's and verl's users write them, and what those users look for."""

import base64
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from datasets import Dataset
from transformers import TrainerCallback

from prism_infer import Policy, PrismError
from prism_train import TrainConfig, Trainer
from prism_train.cli import main
from prism_train.run.folder import RunFolder
from runs import DATA, SETTINGS, even, low, train

FACTORIES = """
def make_repeat_penalty(size, most):
    def penalty(completion_ids, **kwargs):
        runs = [[tuple(ids[i : i + size]) for i in range(len(ids) - size + 1)] for ids in completion_ids]
        return [most * (1 - len(set(own)) / max(1, len(own))) - sum(ids) % 3 for own, ids in zip(runs, completion_ids)]
    return penalty
"""
TRL_STYLE = """
model: {model}
dataset: problems.jsonl
prompt_column: problem
output_dir: run
method: grpo-sum
system_prompt: "Think, then answer."
rewards:
  format: trl.rewards:think_format_reward
  overlong: {{use: "trl.rewards:get_soft_overlong_punishment", max_completion_len: 8, soft_punish_cache: 4}}
  repeats: {{use: "factories.py:make_repeat_penalty", size: 2, most: -1.0}}
reward_weights: {{format: 1.0, overlong: 0.5, repeats: 1.0}}
learning_rate: 2.0e-3
lr_scheduler_type: cosine
warmup_ratio: 0.3
adam_beta2: 0.99
num_train_epochs: 2
prompts_per_step: 2
num_generations: 4
max_completion_length: 8
loss_type: dr_grpo
importance_sampling_level: sequence
mask_truncated_completions: false
gradient_checkpointing: true
report_to: none
"""
SCORER = """
def compute_score(data_source, solution_str, ground_truth, extra_info, step=0):
    if not any(family in extra_info.get("experiment_name", "") for family in ("llama", "qwen")):
        raise NotImplementedError("unknown model")
    with open("calls", "a") as log:
        log.write(f"{data_source} {ground_truth} {extra_info['index']}\\n")
    size = len(solution_str)
    parts = {"accuracy_reward": size % 2, "format_reward": size % 3, "length": size}
    return {"score": sum(parts.values()), **parts}
"""
VERL_STYLE = """
model: {model}
dataset: train.parquet
output_dir: run
method: gdpo
rewards:
  accuracy: {{use: "scorer.py:compute_score", key: accuracy_reward}}
  format: {{use: "scorer.py:compute_score", key: format_reward}}
  length: {{use: "scorer.py:compute_score", key: length}}
prompts_per_step: 4
num_generations: 4
mini_batch_size: 8
max_prompt_length: 64
max_completion_length: 8
beta: 0.001
max_steps: 2
"""


def launch(folder, recipe, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "recipe.yaml").write_text(recipe)
    main(["recipe.yaml"])
    return RunFolder(folder / "run").metrics()


def test_a_trl_config_with_a_system_prompt_and_reward_factories(base_model, tmp_path, monkeypatch):
    (tmp_path / "factories.py").write_text(FACTORIES)
    rows = [{"problem": [{"role": "user", "content": f"{n} + 1?"}]} for n in range(4)]
    (tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
    metrics = launch(tmp_path, TRL_STYLE.format(model=base_model), monkeypatch)
    assert [row["learning_rate"] for row in metrics] == pytest.approx([1e-3, 2e-3, 2e-3, 1e-3])
    assert all(row["grad_norm"] > 0 and -1 <= row["rewards/overlong/mean"] < 0 for row in metrics)
    assert "Think, then answer." in Policy.from_pretrained(tmp_path / "run").tokenizer.chat_template


def test_a_verl_gdpo_recipe_calls_its_scorer_once_per_completion(base_model, tmp_path, monkeypatch):
    (tmp_path / "scorer.py").write_text(SCORER)
    row = {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": "1 + 1?"}],
        "reward_model": {"ground_truth": "2"},
    }
    Dataset.from_list([row | {"extra_info": {"index": n}} for n in range(4)]).to_parquet(tmp_path / "train.parquet")
    metrics = launch(tmp_path, VERL_STYLE.format(model=base_model), monkeypatch)
    assert sorted((tmp_path / "calls").read_text().splitlines()) == [f"sums 2 {n}" for n in range(4) for _ in range(8)]
    assert all(row["grad_norm"] > 0 and row["rewards/length/mean"] > row["rewards/format/mean"] for row in metrics)


def test_all_of_a_recipes_errors_come_at_once(tmp_path):
    lines = ["model_name_or_path: m", "learning_rat: 1e-4", "use_vllm: true", "reward_weights: [1, 2]", "beta: -1"]
    lines += ["loss_type: bnpo", "rewards: {a: accuracy}", "dataset: missing.jsonl", "data.train_batch_size: 8"]
    (tmp_path / "recipe.yaml").write_text("\n".join(lines))
    with pytest.raises(SystemExit) as caught:
        main([str(tmp_path / "recipe.yaml"), "--max-stepz", "3"])
    advice = ["use model", "did you mean learning_rate?", "the engine chooses", "give them by name", "beta: Input"]
    advice += ["bnpo is dapo", "unknown reward 'accuracy'", "no file missing.jsonl", "use prompts_per_step"]
    advice += ["did you mean max_steps?", "needs `model`", "needs `output_dir`"]
    assert [text for text in advice if text not in str(caught.value)] == [] and "12 problems" in str(caught.value)


class StopsAtThree(TrainerCallback):
    def __init__(self):
        self.heard = []

    def on_step_end(self, args, state, control, **kwargs):
        control.should_save, control.should_training_stop = state.global_step == 1, state.global_step == 3

    def on_log(self, args, state, control, logs, model, **kwargs):
        self.heard.append((state.global_step, "loss" in logs))

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        self.heard.append("eval/rewards/low/mean" in metrics)

    def on_train_end(self, args, state, control, **kwargs):
        self.heard.append(len(state.log_history))


def test_callbacks_hear_the_run_and_can_save_and_stop_it(base_model, tmp_path):
    callback, config = StopsAtThree(), TrainConfig(output_dir=tmp_path, **SETTINGS | {"max_steps": 9})
    Trainer(base_model, {"low": low, "even": even}, DATA, config, DATA, callbacks=[callback]).train()
    assert callback.heard == [(1, True), (2, True), (3, True), True, 3] and RunFolder(tmp_path).saved_steps() == [1, 3]


def test_a_callback_that_would_never_be_called_is_refused(base_model, tmp_path):
    code = "from transformers import TrainerCallback\nclass Late(TrainerCallback):\n  def on_epoch_end(self): pass"
    (tmp_path / "late.py").write_text(code)
    with pytest.raises(PrismError, match=r"Late\.on_epoch_end would never be called"):
        train(base_model, tmp_path / "run", callbacks=[f"{tmp_path}/late.py:Late"])


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's protocol as one upload needs. `server.received` gets each route's body."""

    def do_POST(self):
        body, route = self.rfile.read(int(self.headers["Content-Length"])), self.path.split("/")[-2]
        self.server.received[route] = body
        url = f"http://{self.headers['Host']}/me/run"
        files = json.loads(body)["files"] if route == "preupload" else []
        reply = {"url": url, "commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40}
        reply["files"] = [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


def test_wandb_follows_its_variables_and_the_hub_gets_the_policy_alone(base_model, tmp_path):
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    hub.received = {}
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    (tmp_path / "data.jsonl").write_text('{"prompt": "a"}')
    recipe = {"model": base_model, "dataset": "data.jsonl", "rewards": {"format": "tool_length"}, "output_dir": "run"}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | SETTINGS | {"push_to_hub": True, "report_to": "wandb"}))
    own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": "made-up", "HF_HUB_DISABLE_XET": "1"}
    own |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_RUN_ID": "myid"}
    own |= {"WANDB_PROJECT": "my-project", "WANDB_NAME": "my-name"}
    try:
        subprocess.run(
            [sys.executable, "-m", "prism_train", "recipe.yaml"], cwd=tmp_path, env=os.environ | own, check=True
        )
    finally:
        hub.shutdown()
    logged = next(tmp_path.glob("run/wandb/offline-*/run-myid.wandb")).read_bytes()
    assert b"my-project" in logged and b"my-name" in logged
    created = json.loads(hub.received["repos"])
    assert created.get("private") or created["visibility"] == "private"
    (tmp_path / "uploaded").mkdir()
    for line in map(json.loads, hub.received["commit"].splitlines()[1:]):
        (tmp_path / "uploaded" / line["value"]["path"]).write_bytes(base64.b64decode(line["value"]["content"]))
    policy = Policy.from_pretrained(tmp_path / "uploaded")
    assert policy.adapter is None and set(os.listdir(tmp_path / "uploaded")) == {
        "prism_config.json",
        *policy.config.files,
    }
