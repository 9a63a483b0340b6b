description: The yardstick's `wide` grid, with 64 heads and their dense baseline.

grid:
  hashes: [128, 512, 2048, 4096]
  l1: [0, 1e-5, 1e-4, 1e-3]
  l2: [0, 1e-5]
  bias: [true, false]
