description: >
  Measures the effect of SCARF pre-training with all, noisy or few labels, using the paper's network
  on ten OpenML-CC18 datasets. docs/data.md lists the data files. View the results with --metric
  accuracy.

grid:
  method: dense
  encoder.preset: scarf
  pretrain: [none, scarf]
  split_seed: [0, 1, 2, 3, 4]

datasets:
  - {data: data/cc18/phoneme.arff.gz, target: Class}
  - {data: data/cc18/spambase.arff.gz, target: class}
  - {data: data/cc18/adult-*.csv.gz, header: false, target: 14}
  - {data: data/cc18/bank-full.csv.gz, target: y}
  - {data: data/cc18/kr-vs-kp.arff.gz, target: class, positive: nowin}
  - {data: data/cc18/letter.arff.gz, target: class}
  - {data: data/cc18/mfeat-factors.arff.gz, target: class}
  - {data: data/cc18/pendigits.arff.gz, target: class}
  - {data: data/cc18/sick.arff.gz, target: Class}
  - {data: data/cc18/splice.arff.gz, target: Class, drop: Instance_name}

rows:
  - {}
  - {label_noise: 0.3}
  - {labelled: 0.25}
