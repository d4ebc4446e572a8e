# Science questions at CPU scale. A 135M model cannot pick letters, so it answers with the option's text.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/science-cpu
dataset: prism_bench.tasks:arc_easy
dataset_args: {answer_text: true}
rewards:
  correctness: {use: choice_correctness, block_only: true}
  format: {use: choice_format, accept_text: true}

warm_start_steps: 15
warm_start_learning_rate: 1e-3
max_steps: 12
prompts_per_step: 4
num_generations: 4
max_prompt_length: 192
overlong_prompts: drop
max_completion_length: 40
learning_rate: 2e-4
lora_rank: 8
