description: >
  Runs the grid of `hashes` with linear heads that learn the labels of rows held out from the
  encoder.
  To use your own data, pass --data FILE --target COL.

grid:
  holdout: 0.5
  hidden: 0

# These rows must equal those of hashes.yaml. Experiment files cannot include one another.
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
  # 1 plus or minus three relative standard errors (0.03 each) of the test split's positive rate.
  - require: test_calibration_ratio >= 0.91 and test_calibration_ratio <= 1.09
