description: >
  Compares long random codes with short learned codes for click prediction.
  To use your own data, pass --data FILE --target COL.

grid:
  target: click
  learnable.joint: true
  learnable.extra: distance
  learnable.teacher: labels

rows:
  - {hashes: 4096}
  - {hashes: 8192}
  - {method: learnable, learnable.schedule: none}
  - {method: learnable, learnable.schedule: fixed}
  - {method: learnable, learnable.schedule: rising}
  - {method: probit, hashes: 4096}
  - {method: probit, hashes: 4096, hidden: 64}

expect:
  - where: method = dense
    require: test_bss >= 0.02
  # The target `kept` of 0.97, minus three standard errors (0.02 each) on the test split.
  - require: kept >= 0.91
  - where: learnable.schedule = rising
    require: level_of_bin >= 0.98
