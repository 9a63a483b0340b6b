description: >
  Measures how many bits four outcomes of KuaiRand need, with the code trained on all four or only
  on clicks. docs/data.md lists the data file.
  To use your own data, pass --data FILE --target COL.

grid:
  seed: [0, 1, 2]

datasets:
  - &kuairand
    data: data/clicks/kuairand.parquet
    target: is_click
    drop: [is_comment, is_follow]
    split: time:time_ms
    also_target: [long_view, is_like, is_profile_enter]
  - <<: *kuairand
    also_target: []
    probe: [long_view, is_like, is_profile_enter]

rows:
  - {method: float}
  - {method: distil, hashes: [8, 16, 32, 64, 256]}
  - {method: [lsh, offset], hashes: 256}
