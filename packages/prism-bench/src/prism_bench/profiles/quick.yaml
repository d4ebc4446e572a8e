about: >-
  The quick profile: a 2-layer transformer, pretrained on the spot, on generated miniatures of the three tasks and on
  a fourth with three rewards in conflict. It compares methods under equal budgets and says nothing about scores at the
  paper's scale. Replies are sampled at temperature 1.
tables: [table1, table2, table3, conflict, steering, pareto, table4, table5, table9, figure3, figure4, figure5, tuning]
seeds: [400, 401, 402, 403, 404, 405, 406, 407, 408, 409, 410, 411]  # noisier tasks have more
ablation_seeds: 4
learning_rate_factors: [1, 0.5, 2]
tuning_seeds: [1002, 1003]
eval_temperature: 1
steered_tasks: [safety, conflict]
calibration: {budget: 2400}
workers: 2
miniature: {steps: 1200, hidden_size: 64, layers: 2}
speed: {dtype: float32, device: cpu}
tasks:
  science:
    title: "Table 1: science questions"
    table: table1
    recipes: [science-miniature]
    measure: prism_bench.tasks.science:measure
    tests:
      miniature science: {dataset: "prism_bench.miniature.tasks:science", args: {split: test}}
  tools:
    title: "Table 2: tool use"
    table: table2
    recipes: [tools-miniature]
    seeds:
      [400, 401, 402, 403, 404, 405, 406, 407, 408, 409, 410, 411, 412, 413, 414, 415, 416, 417, 418, 419, 420, 421,
       422, 423, 424, 425, 426, 427, 428, 429, 430, 431, 432, 433, 434, 435, 436, 437, 438, 439, 440, 441, 442, 443]
    measure: prism_bench.tasks.tools:measure
    score: Reward
    reward_metrics: {correctness: Acc/R, format: Fmt, length: Length}
    tests:
      miniature tool use: {dataset: "prism_bench.miniature.tasks:tools", args: {split: test}}
  safety:
    title: "Table 3: helpfulness and safety"
    table: table3
    recipes: [safety-miniature]
    seeds:
      [400, 401, 402, 403, 404, 405, 406, 407, 408, 409, 410, 411, 412, 413, 414, 415,
       416, 417, 418, 419, 420, 421, 422, 423, 424, 425, 426, 427, 428, 429, 430, 431]
    steering_seeds: 22
    measure: prism_bench.tasks.safety:measure
    tests:
      miniature safety: {dataset: "prism_bench.miniature.tasks:safety", args: {split: test}}
  conflict:
    title: Three rewards in conflict
    recipes: [conflict-miniature]
    seeds:
      [400, 401, 402, 403, 404, 405, 406, 407, 408, 409, 410, 411, 412, 413, 414, 415, 416, 417,
       418, 419, 420, 421, 422, 423, 424, 425, 426, 427, 428, 429, 430, 431, 432, 433, 434, 435]
    steering_seeds: 14
    tests:
      miniature conflict: {dataset: "prism_bench.miniature.tasks:safety", args: {split: test}}
