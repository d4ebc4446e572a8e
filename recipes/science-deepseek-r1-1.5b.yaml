# Science questions as in the paper, for 8 GPUs. Never run at this scale.
model: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
output_dir: runs/science-deepseek-r1-1.5b
dataset: prism_bench.tasks:sciknoweval
rewards:
  correctness: {use: choice_correctness, block_only: true}
  format: {use: choice_format, reasoning_tag: think, order_only: true}

# The paper's Table 6 and Appendix D. We read its batch size as completions.
insert_prefix: true
prefix_learning_rate: null
lora_rank: 32
lora_alpha: 64
lora_dropout: 0.05
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
num_generations: 4
prompts_per_step: 128
max_prompt_length: 1024
max_completion_length: 1000
learning_rate: 1e-5
num_train_epochs: 1.5

# Ours
overlong_prompts: drop
distributed: zero2
gradient_checkpointing: true
