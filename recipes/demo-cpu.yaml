# The demo's two opposed rewards, at the small benchmark's budget.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/demo-cpu
dataset: prism_bench.demo_task:demo_prompts
rewards:
  brief: prism_bench.demo_task:brief
  thorough: prism_bench.demo_task:thorough

max_completion_length: 56
max_steps: 24
prompts_per_step: 4
num_generations: 4
temperature: 0.8
learning_rate: 3e-4
lora_rank: 8
gradient_accumulation_steps: 1
save_steps: 4

# As in the demo. With one update a step, the clip binds only PRISM's branches, and only a blend draws weights.
epsilon: 0.9
epsilon_high: 3.0
default_weight_share: 0
