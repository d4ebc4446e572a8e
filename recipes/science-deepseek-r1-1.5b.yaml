# Science questions with the paper's backbone and method, for 8 GPUs. Never run at this scale.
# The paper's project page gives no hyperparameters; these are ours.
model: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
output_dir: runs/science-deepseek-r1-1.5b
dataset: prism_bench.tasks:sciknoweval
dataset_args: {reasoning_tag: think}
rewards:
  correctness: choice_correctness
  format: {use: choice_format, reasoning_tag: think, tag_in_prompt: true}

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
max_steps: 300
max_prompt_length: 1024
max_completion_length: 2048
