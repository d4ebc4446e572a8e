# Tool use at CPU scale: short prompts only, and a length reward that a 64-token reply can reach.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/tools-cpu
dataset: prism_bench.tasks:toolrl
rewards:
  correctness: tool_correctness
  format: tool_format
  length: {use: tool_length, max_words: 24}

warm_start_steps: 24
warm_start_learning_rate: 2e-3
max_steps: 6
prompts_per_step: 2
num_generations: 4
max_prompt_length: 640
overlong_prompts: drop
max_completion_length: 80
temperature: 0.8
learning_rate: 2e-4
lora_rank: 8
