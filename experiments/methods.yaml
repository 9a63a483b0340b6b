description: >
  Compares the methods with their default options, at each bit count that they support.
  To use your own data, pass --data FILE --target COL.

grid:
  hashes: [16, 64, 128, 192]

rows:
  - method: [lsh, sign, threshold, probit, pca, itq, spread, dh, bdnn, rabitq, pq, opq, kmh]
  - {method: lsh, lsh.orthogonal: true}
  - {method: vq, hashes: [4, 8, 12]}
  - {method: kmh-naive, hashes: [2, 3]}
  - method: [ssh, dsh, subic, ste, learnable, two-head]
  - {method: [dh, bdnn], dh.supervised: true, bdnn.supervised: true}
