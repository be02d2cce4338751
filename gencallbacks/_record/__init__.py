"""What is measured on a trained module: scores, probes, weights and activations."""
