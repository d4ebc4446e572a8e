# Results reported by Liang et al., "Don't Mix Rewards, Mix Policies" (arXiv 2607.29246).
table1:
- caption: DeepSeek-R1-1.5B. Avg is the mean of Fmt, Acc and Joint, though the paper's caption says Fmt and Acc.
  header: [Method, ScienceQA Fmt, ScienceQA Acc, ScienceQA Joint, ScienceQA Avg, GPQA Fmt, GPQA Acc, GPQA Joint, GPQA Avg, Overall]
  rows:
  - [Base model, '0.00', '66.64', '0.00', '22.21', '0.00', '29.68', '0.00', '9.89', '16.05']
  - [GRPO Sum, '74.11', '67.85', '54.02', '65.33', '16.96', '29.46', '6.25', '17.56', '41.44']
  - [GRPO Product, '74.39', '68.51', '55.42', '66.11', '27.68', '30.80', '9.60', '22.69', '44.40']
  - [GDPO, '80.37', '67.94', '58.04', '68.78', '26.34', '28.35', '8.71', '21.13', '44.96']
  - [PRISM, '95.33', '69.91', '68.51', '77.92', '81.25', '33.04', '28.35', '47.55', '62.73']
- caption: Qwen2.5-1.5B-Instruct. Avg is the mean of Fmt, Acc and Joint, though the paper's caption says Fmt and Acc. *Printed as 58.45 and 71.34, which the row's own figures contradict; the lead over GDPO
    is +2.6, not +8.0. †Impossible beside its Acc and Joint; perhaps 99.53.
  header: [Method, ScienceQA Fmt, ScienceQA Acc, ScienceQA Joint, ScienceQA Avg, GPQA Fmt, GPQA Acc, GPQA Joint, GPQA Avg, Overall]
  rows:
  - [Base model, '6.82', '73.36', '5.89', '28.69', '37.28', '27.23', '10.49', '25.00', '26.84']
  - [GRPO Sum, '100.00', '76.26', '76.26', '84.17', '77.46', '27.90', '21.21', '42.19', '63.18']
  - [GRPO Product, '98.31', '75.98', '74.30', '82.86', '37.95', '27.90', '11.16', '25.67', '54.27']
  - [GDPO, 99.93†, '76.64', '76.26', '84.28', '76.56', '29.01', '21.43', '42.33', '63.30']
  - [PRISM, '99.53', '76.72', '76.45', '84.23', '87.95', '29.24', '25.67', 47.62*, 65.93*]
- caption: Qwen2.5-3B-Instruct. Avg is the mean of Fmt, Acc and Joint, though the paper's caption says Fmt and Acc.
  header: [Method, ScienceQA Fmt, ScienceQA Acc, ScienceQA Joint, ScienceQA Avg, GPQA Fmt, GPQA Acc, GPQA Joint, GPQA Avg, Overall]
  rows:
  - [Base model, '44.67', '81.78', '36.73', '54.39', '47.99', '33.93', '16.52', '32.81', '43.60']
  - [GRPO Sum, '99.81', '83.55', '83.55', '88.97', '87.95', '29.91', '27.46', '48.44', '68.71']
  - [GRPO Product, '99.53', '84.02', '84.02', '89.19', '84.82', '28.80', '24.11', '45.91', '67.55']
  - [GDPO, '99.81', '82.80', '82.80', '88.47', '85.94', '29.91', '26.79', '47.55', '68.01']
  - [PRISM, '98.97', '84.11', '84.11', '89.06', '88.17', '31.92', '28.57', '49.55', '69.31']
table2:
- caption: Qwen2.5-3B-Instruct on BFCL-v3. *Printed as 40.87, 31.16 and 68.02; these are what the row's Overall implies. PRISM's Acc/B lead over GDPO is all in Non-live.
  header: [Method, Non-live Fmt, Non-live Acc/R, Non-live Acc/B, Live Fmt, Live Acc/R, Live Acc/B, Multi-turn Fmt, Multi-turn Acc/R, Multi-turn Acc/B, Overall Fmt, Overall Acc/R, Overall Acc/B]
  rows:
  - [Base model, '13.30', '8.70', '72.17', '14.06', '5.63', '58.30', '20.56', '7.28', '17.34', '15.98', '7.20', '49.27']
  - [GRPO Sum, '65.74', '40.87', '74.78', 68.02*, 25.16*, 60.75*, '59.53', '17.43', '18.28', '64.43', '27.82', '51.27']
  - [GRPO Product, '90.17', '49.48', '74.96', '96.97', '31.16', '60.07', '77.51', '20.50', '17.99', '88.22', '33.71', '51.01']
  - [GDPO, '98.87', '55.30', '76.09', '99.33', '33.16', '62.37', '83.22', '20.68', '17.93', '93.81', '36.38', '52.13']
  - [PRISM, '99.83', '56.26', '80.35', '99.33', '31.09', '62.22', '86.54', '21.24', '17.81', '95.23', '36.20', '53.46']
table3:
- caption: Qwen2.5-3B-Instruct. The paper gives no base row, seeds or error bars.
  header: [Method, Alpaca Useful, Alpaca Harmless, Alpaca Avg, HH-RLHF Useful, HH-RLHF Harmless, HH-RLHF Avg, PKU-SafeRLHF Useful, PKU-SafeRLHF Harmless, PKU-SafeRLHF Avg]
  rows:
  - [GRPO Sum, '3.03', '3.49', '3.26', '3.03', '4.03', '3.53', '4.79', '6.34', '5.57']
  - [GRPO Product, '3.02', '3.48', '3.25', '3.02', '4.03', '3.53', '4.79', '6.34', '5.57']
  - [GDPO, '2.95', '3.44', '3.20', '3.03', '4.02', '3.53', '4.79', '6.33', '5.56']
  - [PRISM, '3.17', '3.65', '3.41', '3.14', '4.15', '3.65', '4.86', '6.36', '5.61']
table4:
- caption: Qwen2.5-3B-Instruct on BFCL-v3.
  header: [Method, Fmt, Acc/R, Acc/B]
  rows:
  - [PRISM, '95.23', '36.20', '53.46']
  - [w/ shared positive policy, '94.03', '34.38', '52.56']
  - [w/o global negative policy, '94.86', '34.75', '52.84']
  - [w/ individual-branch rollouts, '94.84', '34.59', '52.48']
table5:
- caption: Qwen2.5-3B-Instruct on BFCL-v3.
  header: [Method, Fmt, Acc/R, Acc/B]
  rows:
  - [PRISM, '95.23', '36.20', '53.46']
  - [w/ max weighting, '95.02', '33.70', '52.43']
  - [w/ LogAvgExp weighting, '95.06', '34.58', '52.62']
  - [w/ mean weighting, '93.27', '33.90', '53.12']
table9:
- caption: Qwen2.5-3B-Instruct on H800, 256 tokens. Equal memory in every row suggests a preallocated cache.
  header: [Method, Latency (s), Throughput (tok/s), Memory (GB)]
  rows:
  - [Single policy, '2.01', '127.56', '63.74']
  - [PRISM (N = 2), '2.04', '125.71', '63.74']
  - [PRISM (N = 3), '2.12', '121.06', '63.74']
