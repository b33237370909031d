"""PyTorch's files, read without PyTorch and without unpickling."""
