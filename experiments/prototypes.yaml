description: >
  Compares hyperspherical prototypes with softmax by embedding dimension: with all labels, ten
  labels per class, and imbalanced classes. docs/data.md lists the data files.

grid:
  method: [dense, lsh]
  hashes: 64
  objective: [softmax, prototypes]
  encoder.output_width: [3, 10, 32]

datasets:
  - {data: data/cc18/letter.arff.gz, target: class}
  - {data: data/cc18/letter.arff.gz, target: class, labels_per_class: 10}
  - {data: data/cc18/letter.arff.gz, target: class, imbalance: 100}
  - {data: data/images/mnist10k.npz, as_features: true}
  - {data: data/images/mnist10k.npz, as_features: true, labels_per_class: 10}
  - {data: data/images/mnist10k.npz, as_features: true, imbalance: 100}
  - {data: rotated-digits, encoder.output_width: 3}
