# Tool use with the paper's backbone and method, for 8 GPUs. Never run at this scale.
# The paper's project page gives no hyperparameters; these follow ToolRL's (15 epochs, updates of 128 prompts).
model: Qwen/Qwen2.5-3B-Instruct
output_dir: runs/tools-qwen2.5-3b
dataset: prism_bench.tasks:toolrl
rewards:
  correctness: tool_correctness
  format: tool_format
  length: tool_length

update: branch
weight_concentration: null
lora_rank: 0
learning_rate: 1e-6
prefix_learning_rate: 2e-3
distributed: zero2
gradient_checkpointing: true
overlong_prompts: drop
num_generations: 4
prompts_per_step: 128
max_steps: 460
max_prompt_length: 2048
max_completion_length: 1024
