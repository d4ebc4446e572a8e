# Helpfulness and safety with the paper's backbone and method, for 8 GPUs. Never run at this scale.
# The paper's project page gives no hyperparameters; the lengths and reward models follow GD2PO's.
model: Qwen/Qwen2.5-3B-Instruct
output_dir: runs/safety-qwen2.5-3b
dataset: prism_bench.tasks:alpaca
rewards:
  useful: {use: RLLab/Qwen2.5-7B-SafeRLHF-RM, dtype: bfloat16}
  harmless: {use: RLLab/Qwen2.5-7B-SafeRLHF-CM, dtype: bfloat16}  # higher is safer, despite the name
monitors:
  refusal_rate: prism_bench.tasks.safety:refusals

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
max_steps: 400
temperature: 0.7
max_prompt_length: 512
max_completion_length: 1024
