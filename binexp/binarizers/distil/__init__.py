"""`distil`: a nested code that is distilled from the baseline's logits or from nearest neighbors.

- `method` has the options, and fits the residual quantizer for labeled data.
- `residual` has that quantizer and its greedy least-squares fit.
- `networks` has the student, which approximates logits, and the network for unlabeled data.
"""
