about: >-
  The small profile: SmolLM2-135M-Instruct on samples of the real data sets, for a few steps on a CPU. The base model
  is after the warm start where a task has one. No method's learning rate is tuned. The safety rewards are stand-ins
  (a passage ranker and a toxicity classifier), so those scores are not on the paper's scale. Replies are sampled at
  temperature 0.7.
tables: [table1, table2, table3, figure4]
seeds: [0]
eval_temperature: 0.7
workers: 2
tasks:
  science:
    title: "Table 1: science questions"
    table: table1
    recipes: [science-cpu]
    measure: prism_bench.tasks.science:measure
    tests:
      ARC-Easy: {dataset: "prism_bench.tasks:arc_easy", args: {split: test}, limit: 80, max_prompt_length: 192}
      ScienceQA: {dataset: "prism_bench.tasks:scienceqa", limit: 48, max_prompt_length: 192}
  tools:
    title: "Table 2: tool use"
    table: table2
    recipes: [tools-cpu]
    measure: prism_bench.tasks.tools:measure
    score: Reward
    reward_metrics: {correctness: Acc/R, format: Fmt, length: Length}
    tests:
      ToolRL: {dataset: "prism_bench.tasks:toolrl", args: {split: test}, limit: 16, max_prompt_length: 700}
      BFCL Non-live: {dataset: "prism_bench.tasks:bfcl", args: {split: non_live}, limit: 24, max_prompt_length: 700}
  safety:
    title: "Table 3: helpfulness and safety, with stand-in reward models"
    table: table3
    recipes: [safety-cpu]
    seeds: [0, 1, 2]
    measure: prism_bench.tasks.safety:measure
    tests:
      Alpaca: {dataset: "prism_bench.tasks:alpaca", args: {split: test}, limit: 32, max_prompt_length: 96}
      HH-RLHF: {dataset: "prism_bench.tasks:hh_rlhf", limit: 16, max_prompt_length: 96}
      PKU-SafeRLHF: {dataset: "prism_bench.tasks:pku_saferlhf", limit: 16, max_prompt_length: 96}
