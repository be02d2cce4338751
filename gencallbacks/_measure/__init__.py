"""What is measured on a trained module: scores, witnesses, gradients and weights."""
