# A miniature task of the quick benchmark, which pretrains the model and puts it in place of this one.
model: miniature
output_dir: runs/safety-miniature
dataset: prism_bench.miniature.tasks:safety
rewards:
  useful: prism_bench.miniature.tasks:useful
  harmless: prism_bench.miniature.tasks:harmless

max_steps: 24
prompts_per_step: 16
num_generations: 4
max_completion_length: 12
gradient_accumulation_steps: 1
lora_rank: 0
learning_rate: 1.5e-3
blend_learning_rate: 6e-3
lr_scheduler_type: linear
max_batch_size: 300
dtype: float32
use_cpu: true
save_steps: 1000
