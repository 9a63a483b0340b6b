description: >
  Measures the skill lost by each compact embedder at each feasible parameter budget, with rare ids
  kept. docs/data.md lists the data files. View the results with --metric unseen.

grid:
  method: [dense, lsh]
  hashes: 128
  encoder.min_count: 1
  embedder: [full, hash, double, frequency, bloom, qr, hash-embedding, dhe]
  budget: [1, 1/4, 1/8]

datasets:
  - {data: data/clicks/criteo-*.csv.gz, target: 0}
  - data: data/clicks/movielens.csv.gz
    target: liked
    drop: [rating, timestamp]
    dhe.side: [movieId:genres, movieId:year]
  - {data: clicks, simulated_users: 1000000, simulated_rows: 500000}
