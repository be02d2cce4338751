# Do dropout, weight decay and augmentation lower the information, and in which layers?
model: gencallbacks.models.CNN
data:
  class_path: gencallbacks.data.Images
  init_args: {source: cifar10, size: 2000, test_size: 1000}
trainer: {max_epochs: 20, enable_progress_bar: false, enable_model_summary: false}
generalization: {runs: 8, twins: 2, checkpoints: 0, probe_pairs: 2000, match: epochs, max_time: null}
sweep:
  out: sweeps/cifar10-regularisers
  pools: 2
  grid:
    - model.dropout: [0, 0.2]
    - model.weight_decay: [5]
    - model.shift: [3]
