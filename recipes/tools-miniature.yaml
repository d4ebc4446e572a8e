# A miniature task of the quick benchmark, which pretrains the model and puts it in place of this one.
model: miniature
output_dir: runs/tools-miniature
dataset: prism_bench.miniature.tasks:tools
rewards:
  correctness: tool_correctness
  format: tool_format
  length: {use: tool_length, max_words: 9}

max_steps: 16
prompts_per_step: 16
num_generations: 4
max_completion_length: 22
gradient_accumulation_steps: 1
lora_rank: 0
learning_rate: 1e-3
lr_scheduler_type: linear
max_batch_size: 300
dtype: float32
use_cpu: true
save_steps: 1000
