# The threshold learner on one pool of 20 examples. `gencallbacks toy` averages over pools, as the closed forms do.
seed_everything: 0
model:
  class_path: gencallbacks.models.Threshold
data:
  class_path: gencallbacks.data.ThresholdData
  init_args:
    a: 0.6
    size: 20
trainer:
  max_epochs: 1
  accelerator: cpu
generalization:
  runs: 64
  twins: 128
  loss_range: [0, 1]
