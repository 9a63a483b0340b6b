description: >
  Measures the skill kept at each bit count, on six public tables and the simulated log, with three
  seeds. docs/data.md lists the data files.
  To use your own data, pass --data FILE --target COL.

grid:
  target: y
  seed: [0, 1, 2]
  hashes: [4, 16, 64, 128]

datasets:
  - data: data/ready/shoppers.parquet
  - data: data/ready/criteo.parquet
  - data: data/ready/bank.parquet
  - data: data/ready/adult.parquet
  - data: data/ready/movielens.parquet
  - data: data/clicks/kuairand.parquet
    target: is_click
    drop: [long_view, is_like, is_profile_enter, is_comment, is_follow]
    split: time:time_ms
  - {data: clicks, target: lc120h, drop: pc48h}

rows:
  - method: float
  - {method: [lsh, offset], hashes: [4, 16, 64, 128, 512, 2048]}
  - method: [itq, learnable]
  - {method: distil, hashes: [4, 8, 16, 64]}
  # Heads that learn labels on the encoder's training rows, where the embedding is overfitted.
  - {method: [lsh, offset], hashes: [64, 2048], teacher: labels}
