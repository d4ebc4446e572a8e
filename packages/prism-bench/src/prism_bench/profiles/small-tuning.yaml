extends: small
about: >-
  The tuning behind the small profile, which records the chosen rates as its tasks' rate_factors. It has the same runs
  on another seed, and scores them on validation rows.
tables: [tuning]
learning_rate_factors: [1, 2.5, 5]
tuning_seeds: [1002]
