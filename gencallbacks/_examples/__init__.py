"""From a loader to fixed batches: the same tensors for every run, however random the dataset is."""
