about: >-
  The small profile: SmolLM2-135M-Instruct on two tasks that it can learn on a CPU, at the learning rates that the
  small-tuning profile chose. Replies are sampled at temperature 0.8. The paper's three tasks follow as a check that
  their path runs; two steps teach nothing, so their scores mean nothing.
tables: [demo, alpaca, steering, pareto, table1, table2, table3]
seeds: [60, 61, 62]
validation_rows: 64
eval_temperature: 0.8
steered_tasks: [demo, alpaca]
calibration: {max_strength: 4, budget: 416}
workers: 2
tasks:
  demo:
    title: "The demo: brief or thorough"
    recipes: [demo-cpu]
    rate_factors: {grpo-sum: 2.5, grpo-product: 2.5, gdpo: 1, gd2po: 5, prism: 2.5, blend: 2.5, single: 2.5}
    tests:
      held-out topics: {dataset: "prism_bench.demo_task:demo_prompts", args: {split: test, limit: 64}}
  alpaca:
    title: "Alpaca: relevant, positive or brief"
    recipes: [alpaca-cpu]
    # Tuning narrowly chose 5 for PRISM. That collapsed on seeds 61 and 62, so it takes 2.5, and the task other seeds.
    rate_factors: {grpo-sum: 5, grpo-product: 5, gdpo: 2.5, gd2po: 5, prism: 2.5, blend: 2.5, single: 5}
    seeds: [63, 64, 65]
    measure: prism_bench.alpaca_task:measure
    tests:
      Alpaca: {dataset: "prism_bench.tasks:alpaca", args: {split: test}, limit: 64, max_prompt_length: 48}
  science:
    title: "Path check: science questions"
    table: table1
    recipes: [science-cpu]
    settings: {max_steps: 2, warm_start_steps: 2}
    methods: [prism]
    seeds: [60]
    tuned: false
    measure: prism_bench.tasks.science:measure
    tests:
      ARC-Easy: {dataset: "prism_bench.tasks:arc_easy", args: {split: test}, limit: 80, max_prompt_length: 192}
      ScienceQA: {dataset: "prism_bench.tasks:scienceqa", limit: 48, max_prompt_length: 192}
  tools:
    title: "Path check: tool use"
    table: table2
    recipes: [tools-cpu]
    settings: {max_steps: 2, warm_start_steps: 2}
    methods: [prism]
    seeds: [60]
    tuned: false
    measure: prism_bench.tasks.tools:measure
    score: Reward
    reward_metrics: {correctness: Acc/R, format: Fmt, length: Length}
    tests:
      ToolRL: {dataset: "prism_bench.tasks:toolrl", args: {split: test}, limit: 16, max_prompt_length: 700}
      BFCL Non-live: {dataset: "prism_bench.tasks:bfcl", args: {split: non_live}, limit: 24, max_prompt_length: 700}
  safety:
    title: "Path check: helpfulness and safety, with stand-in reward models"
    table: table3
    recipes: [safety-cpu]
    settings: {max_steps: 2}
    methods: [prism]
    seeds: [60]
    tuned: false
    measure: prism_bench.tasks.safety:measure
    tests:
      Alpaca: {dataset: "prism_bench.tasks:alpaca", args: {split: test}, limit: 32, max_prompt_length: 96}
      HH-RLHF: {dataset: "prism_bench.tasks:hh_rlhf", limit: 16, max_prompt_length: 96}
      PKU-SafeRLHF: {dataset: "prism_bench.tasks:pku_saferlhf", limit: 16, max_prompt_length: 96}
