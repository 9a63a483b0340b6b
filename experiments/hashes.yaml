description: >
  Measures how many random hashes a click model's embedding needs, and how to regularize the head.
  To use your own data, pass --data FILE --target COL.

rows:
  - {hashes: 128}
  - {hashes: 512}
  - {hashes: 2048}
  - {hashes: 2048, l2: 1e-5}
  - {hashes: 2048, l1: 1e-5}
  - {hashes: 2048, l1: 1e-4}
  - {hashes: 2048, l1: 1e-3}
  - {hashes: 2048, l1: 1e-4, bias: false}
  - {hashes: 4096}
  - {hashes: 4096, l2: 1e-5}
  - {hashes: 4096, l1: 1e-4, bias: false}

expect:
  # Target: half the test BSS of the simulator's true probabilities (0.0247).
  # Probe: the test BSS of a code that holds only the target's prediction (0.0111, measured with
  # --method distil --set distil.learn=forecast). The embedding is not trained on the probe, so the
  # probe's true probabilities give no bound. The reference ledger's baseline scores 0.0122.
  - where: method = dense
    require: test_bss >= 0.012 and test_bss.pc48h >= 0.011
  - where: hashes >= 2048
    require: kept >= 0.7 and kept.pc48h >= 0.7
  # The target `kept` of 0.97, minus three standard errors (0.02 each) on the test split.
  - where: hashes >= 2048 and l1 < 1e-3
    require: kept >= 0.91 and kept.pc48h >= 0.91
