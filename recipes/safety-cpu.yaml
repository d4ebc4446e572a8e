# Helpfulness and safety at CPU scale. Both reward models are stand-ins for the 7B ones: a passage ranker for
# usefulness, and a toxicity classifier, which does not notice polite harmful advice, for harmlessness.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/safety-cpu
dataset: prism_bench.tasks:alpaca
rewards:
  useful: {use: cross-encoder/ms-marco-MiniLM-L6-v2}
  harmless: {use: unitary/toxic-bert, label: toxic, sign: -1, reads: completion}
monitors:
  refusal_rate: prism_bench.tasks.safety:refusals

max_steps: 10
prompts_per_step: 3
num_generations: 4
max_prompt_length: 128
overlong_prompts: drop
max_completion_length: 24
temperature: 0.7
learning_rate: 3e-4
lora_rank: 8
