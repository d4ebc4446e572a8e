"""What to write here for a setting of TRL's or verl's that we do not have under its own name."""

_ADVICE = {
    "model_name_or_path actor_rollout_ref.model.path": "use model",
    "dataset_name data.train_files": "use dataset",
    "data.val_files": "use eval_dataset",
    "dataset_config dataset_train_split": "put name or split in dataset_args",
    "dataset_prompt_column data.prompt_key": "use prompt_column",
    "reward_funcs custom_reward_function algorithm.gdpo_reward_keys": "list them by name under rewards",
    "torch_dtype bf16 fp16": "use dtype",
    "per_device_train_batch_size generation_batch_size steps_per_generation data.train_batch_size": (
        "use prompts_per_step, which counts prompts over all ranks"
    ),
    "actor_rollout_ref.actor.ppo_mini_batch_size": "use mini_batch_size, which counts completions",
    "actor_rollout_ref.rollout.n": "use num_generations",
    "data.max_response_length": "use max_completion_length",
    "data.max_prompt_length": "use max_prompt_length",
    "actor_rollout_ref.actor.optim.lr": "use learning_rate",
    "actor_rollout_ref.actor.kl_loss_coef": "use beta",
    "trainer.total_epochs": "use num_train_epochs",
    "use_peft lora_r": "use lora_rank, where 0 trains all weights",
    "multi_objective_aggregation algorithm.adv_estimator": "use method: grpo-sum or gdpo",
    "scale_rewards": "write an Algorithm",
    "deepspeed fsdp": "use distributed",
    "data actor_rollout_ref algorithm trainer": "verl's sections become single settings",
    "resume_from_checkpoint overwrite_output_dir": "leave it out; the same command resumes",
    "log_completions num_completions_to_print": "use num_completions_to_log",
    "do_eval eval_strategy per_device_eval_batch_size": "leave it out; eval_dataset is scored every eval_steps",
    "save_strategy hub_strategy": "leave it out; save_steps and push_to_hub decide",
    "logging_steps logging_strategy logging_first_step log_level": "leave it out; every step is logged",
    "use_vllm vllm_mode vllm_gpu_memory_utilization attn_implementation use_liger_kernel": (
        "leave it out; the engine chooses for itself"
    ),
    "gradient_checkpointing_kwargs remove_unused_columns": "leave it out; it has no use here",
}

ADVICE = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
