# A 784-64-64-64-10 MLP on MNIST.
seed_everything: 0
model:
  class_path: gencallbacks.models.MLP
  init_args:
    widths: [64, 64, 64]
    lr: 1e-3
data:
  class_path: gencallbacks.data.Images
  init_args:
    source: mnist
    root: data
    size: 4000 # Each run trains on half of these: n = 2000.
    batch_size: 64
trainer:
  max_epochs: 20
generalization:
  runs: 16
  twins: 32 # For the upper transport cost, which needs so many for an interval.
  probe_pairs: 2000 # All of them, at every checkpoint too, however short the training is.
  repeats: 2
