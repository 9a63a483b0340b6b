"""The pipeline stages that apply binarizers to a dataset and evaluate their codes."""
