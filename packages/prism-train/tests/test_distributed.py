import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import runs
from families import save_family
from prism_infer import Policy, PrismError
from prism_train.run.folder import RunFolder
from servers import free_port
from tiny import save_model

STRATEGIES = {"ddp": None, "zero1": 1, "zero2": 2, "zero3": 3}


def launch(*commands):
    """Run launchers at once on loopback. `{port}` stands for one free port."""
    port = str(free_port())
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(runs.__file__).parent)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", *(str(word).replace("{port}", port) for word in command)], env=environment
        )
        for command in commands
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.terminate()


TORCHRUN = [
    "torch.distributed.run",
    "--master-addr",
    "127.0.0.1",
    "--master-port",
    "{port}",
    "--local-addr",
    "127.0.0.1",
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    save_model(out / "model", "qwen2", eos_token_id=list(range(2, 50)))  # so that completions end at varied lengths
    for kind in ("gemma3", "qwen3_moe", "falcon"):
        save_family(out / kind, kind)
    launch([*TORCHRUN, "--nproc-per-node", "2", Path(__file__).with_name("ranks.py"), out / "model", out])
    return out, [json.loads((out / f"rank-{rank}.json").read_text()) for rank in range(2)]


def cases(ranks, prefix):
    found = [value for results in ranks[1] for name, value in results.items() if name.startswith(prefix)]
    assert found
    return found


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_updates_equal_the_single_process_reference(ranks, strategy):
    engine = "DistributedDataParallel" if strategy == "ddp" else "DeepSpeedEngine"
    found = cases(ranks, f"update {strategy}")
    print(strategy, "largest relative error:", max(error for _, _, error in found))
    assert len(found) == 16 and all(case[:2] == [engine, STRATEGIES[strategy]] and case[2] < 1e-5 for case in found)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_step_is_the_papers_equations(ranks, strategy):
    print(strategy, "largest relative error:", max(cases(ranks, f"paper {strategy}")))
    assert max(cases(ranks, f"paper {strategy}")) < 3e-5


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_blends_update_equals_its_formula(ranks, strategy):
    assert max(cases(ranks, f"blend {strategy}")) < 1e-4


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_agree_on_slices_that_they_choose_by_their_tokens(ranks, strategy):
    errors, sizes, checkpointed = zip(*cases(ranks, f"sliced {strategy}"), strict=True)
    assert max(errors) < 3e-5 and checkpointed == (True, False, True, False)
    assert sizes[:2] != sizes[2:] and list(map(len, sizes[:2])) == list(map(len, sizes[2:])) and len(sizes[1]) > 1


def test_ranks_wait_longer_than_a_reward_may_take(ranks):
    assert min(cases(ranks, "patience")) > 10 * runs.TrainConfig.reward_timeout_s


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_old_logprobs_have_no_dropout(ranks, strategy):
    assert max(cases(ranks, f"gap {strategy}")) < 1e-4


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_second_update_is_clipped_against_the_old_logprobs(ranks, strategy):
    assert max(cases(ranks, f"iterations {strategy}")) < 3e-5


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_negative_advantages_never_reach_the_backbone_in_bfloat16(ranks, strategy):
    assert all(cases(ranks, f"bfloat16 {strategy}"))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_resuming_is_exact(ranks, strategy):
    assert all(cases(ranks, f"resume {strategy}"))


def test_ranks_ended_their_rollouts_at_different_times(ranks):
    first, second = cases(ranks, "lengths")
    assert first != second


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_zero3_export_is_the_policy_that_one_process_trains(ranks, tmp_path, lora_rank):
    model, folder = ranks[0] / "model", ranks[0] / f"zero3-{lora_rank}-float32"
    settings = {"lora_rank": lora_rank, "max_completion_length": 30, "beta": 0.1}
    alone = runs.train(model, tmp_path, **settings)
    assert [row["rewards/low/mean"] for row in RunFolder(folder).metrics()] == [
        row["rewards/low/mean"] for row in alone
    ]
    ours, expected = (Policy.from_pretrained(path, dtype="float32") for path in (folder, tmp_path))
    ids = torch.arange(9)[None]
    torch.testing.assert_close(
        (ours.model(ids).logits, ours.offsets), (expected.model(ids).logits, expected.offsets), atol=0.02, rtol=0
    )
    with pytest.raises(PrismError, match="rank count was 2 and is now 1"):
        runs.train(model, folder, **settings)


def test_one_ranks_failing_reward_stops_both_after_a_checkpoint(ranks):
    first, second = cases(ranks, "failure")
    assert first == second and "reward 'low' failed on row" in first
    assert RunFolder(ranks[0] / "failing").saved_steps() == [2] and cases(ranks, "warm start") == [1, 1]


@pytest.mark.parametrize(("cause", "message", "step"), [("algorithm", "rank 1 failed", 2), ("loss", "not finite", 1)])
def test_other_failures_stop_both_ranks_after_a_checkpoint(ranks, cause, message, step):
    assert [message in text for text in cases(ranks, f"stopped by the {cause}")] == [True, True]
    assert RunFolder(ranks[0] / cause).saved_steps() == [step]


def test_a_deepspeed_checkpoint_runs_no_code(ranks):
    assert all("cannot resume" in text for text in cases(ranks, "pickle")) and not (ranks[0] / "ran").exists()


def test_multimodal_and_expert_models_train_on_several_ranks(ranks):
    assert max(cases(ranks, "family")) < 1e-3


@pytest.mark.parametrize("launcher", ["two nodes", "accelerate"])
def test_the_command_under_launchers(base_model, tmp_path, launcher):
    (tmp_path / "data.jsonl").write_text('{"prompt": "a"}')
    recipe = {"model": base_model, "dataset": f"{tmp_path}/data.jsonl", "rewards": {"low": "runs:low"}, **runs.SETTINGS}
    (tmp_path / "recipe.yaml").write_text(
        json.dumps(recipe | {"output_dir": f"{tmp_path}/run", "distributed": "zero2"})
    )
    command = ["-m", "prism_train", tmp_path / "recipe.yaml", "--weight_concentration", "null"]
    if launcher == "accelerate":
        flags = [
            "--use_deepspeed",
            "--num_processes",
            "2",
            "--main_process_ip",
            "127.0.0.1",
            "--main_process_port",
            "{port}",
        ]
        launch(["accelerate.commands.launch", *flags, *command])
    else:
        launch(
            *([*TORCHRUN, "--nnodes", "2", "--node-rank", node, "--nproc-per-node", "1", *command] for node in (0, 1))
        )
    assert RunFolder(tmp_path / "run").record()["identity"]["rank count"] == 2
    assert len(list((tmp_path / "run/checkpoints").glob("*/deepspeed/*optim_states.pt"))) == 2
