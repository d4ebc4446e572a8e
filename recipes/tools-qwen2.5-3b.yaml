# Tool use as in the paper, for 8 GPUs. Never run at this scale.
model: Qwen/Qwen2.5-3B-Instruct
output_dir: runs/tools-qwen2.5-3b
dataset: prism_bench.tasks:toolrl
rewards:
  correctness: tool_correctness
  format: tool_format
  length: tool_length

# The paper's Table 7 and Appendix D. We read its batch size as completions.
insert_prefix: true
prefix_learning_rate: null
lora_rank: 32
lora_alpha: 64
lora_dropout: 0.05
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
num_generations: 4
prompts_per_step: 512
mini_batch_size: 128
max_prompt_length: 2048
max_completion_length: 1024
learning_rate: 1e-5
num_train_epochs: 2

# Ours
overlong_prompts: drop
distributed: zero2
gradient_checkpointing: true
