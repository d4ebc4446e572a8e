about: >-
  The paper profile: the paper's own runs, with its backbones, data sets and settings, on 8 GPUs. Like the paper it has one
  seed and tunes nothing. Table 2 and its ablations train on two rewards, and Figures 3 to 5 on up to three. Replies are
  greedy.
tables: [table1, table2, table3, table4, table5, table9, figure3, figure4, figure5]
methods: [base, grpo-sum, grpo-product, gdpo, prism]
seeds: [0]
launcher: [torch.distributed.run, --standalone, --nproc-per-node, "8"]
speed: {model: Qwen/Qwen2.5-3B-Instruct}
tasks:
  science:
    title: "Table 1: science questions"
    table: table1
    recipes: [science-deepseek-r1-1.5b, science-qwen2.5-1.5b, science-qwen2.5-3b]
    measure: prism_bench.tasks.science:measure
    tests:
      ScienceQA: {dataset: "prism_bench.tasks:scienceqa", args: {split: test, subject: natural science, task: closed choice}}
      GPQA: {dataset: "prism_bench.tasks:gpqa"}
  tools:
    title: "Table 2: tool use"
    table: table2
    recipes: [tools-qwen2.5-3b]
    measure: prism_bench.tasks.tools:measure
    score: Reward
    overall: [Fmt, Acc/R, Acc/R+Fmt, Acc/B]
    table_rewards: [correctness, format]
    reward_metrics: {correctness: Acc/R, format: Fmt, length: Length}
    tests:
      BFCL Live: {dataset: "prism_bench.tasks:bfcl", args: {split: live}}
      BFCL Non-live: {dataset: "prism_bench.tasks:bfcl", args: {split: non_live}}
      BFCL Multi-turn: {dataset: "prism_bench.tasks:bfcl", args: {split: multi_turn}}
  safety:
    title: "Table 3: helpfulness and safety"
    table: table3
    recipes: [safety-qwen2.5-3b]
    measure: prism_bench.tasks.safety:measure
    tests:
      Alpaca: {dataset: "prism_bench.tasks:alpaca", args: {split: test}}
      HH-RLHF: {dataset: "prism_bench.tasks:hh_rlhf"}
      PKU-SafeRLHF: {dataset: "prism_bench.tasks:pku_saferlhf"}
