# Three convolutions and a linear layer on CIFAR-10.
# For CIFAR-100: --data.source=cifar100 --model.classes=100
# For image files: --data.source=folder --data.root=DIR
seed_everything: 0
model:
  class_path: gencallbacks.models.CNN
  init_args:
    widths: [16, 32, 32]
    lr: 1e-3
data:
  class_path: gencallbacks.data.Images
  init_args:
    source: cifar10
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
