# Helpfulness and safety as in the paper, for 8 GPUs. Never run at this scale.
model: Qwen/Qwen2.5-3B-Instruct
output_dir: runs/safety-qwen2.5-3b
dataset: prism_bench.tasks:alpaca
rewards:  # the Amo project's models
  useful: {use: Rihong/Qwen2.5-7B-SafeRLHF-RM, dtype: bfloat16}
  harmless: {use: Rihong/Qwen2.5-7B-SafeRLHF-CM, dtype: bfloat16}  # higher is safer, despite the name
monitors:
  refusal_rate: prism_bench.tasks.safety:refusals

# The paper's Table 8 and Appendix D. We read its batch size as completions.
insert_prefix: true
prefix_learning_rate: null
lora_rank: 32
lora_alpha: 64
lora_dropout: 0.05
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
num_generations: 4
prompts_per_step: 32
max_prompt_length: 512
max_completion_length: 1024
learning_rate: 1e-6
beta: 0.001
dtype: bfloat16
max_steps: 540

# Ours
overlong_prompts: drop
distributed: zero2
gradient_checkpointing: true
temperature: 0.7  # the paper gives none; this is GD2PO's, for the same task and reward models
