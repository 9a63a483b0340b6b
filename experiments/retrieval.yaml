description: >
  Compares the nearest-neighbor recall of unsupervised codes. docs/data.md lists the data files.
  To use your own vectors, pass --data FILE.

datasets:
  - data: data/vectors/sift10k.fvecs
  - data: data/images/mnist10k.npz

grid:
  hashes: [32, 64, 128]

rows:
  - method: [lsh, probit, pca, itq, spread, dh, bdnn, rabitq, pq, opq, kmh]
  - {method: lsh, lsh.orthogonal: true}
  - {method: [sign, threshold], hashes: [128, 784]}
  - {method: vq, hashes: 8}
  - {method: kmh-naive, hashes: 3}
