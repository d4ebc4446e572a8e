# Real prompts and three rewards, at the small benchmark's budget: a passage ranker, a sentiment classifier and brevity.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/alpaca-cpu
dataset: prism_bench.tasks:alpaca
rewards:
  relevant: {use: cross-encoder/ms-marco-MiniLM-L6-v2, activation: sigmoid}
  positive:
    {use: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, activation: softmax, reads: completion}
  brief: prism_bench.alpaca_task:brief

system_prompt: Reply in one short sentence.  # or few replies would end in time for `brief` to tell them apart
max_prompt_length: 48
overlong_prompts: drop
max_completion_length: 32
max_steps: 24
prompts_per_step: 4
num_generations: 4
temperature: 0.8
learning_rate: 3e-4
blend_learning_rate: 3e-4  # at the default, replies at the ends of the trade-off broke down
lora_rank: 8
gradient_accumulation_steps: 1
save_steps: 4

# As in the demo. With one update a step, the clip binds only PRISM's branches, and only a blend draws weights.
epsilon: 0.9
epsilon_high: 3.0
default_weight_share: 0
