# Size, label noise, epochs, depth and regularisers on all of the data.
# Full size: it has not been run.
model: gencallbacks.models.CNN
data:
  class_path: gencallbacks.data.Images
  init_args: {source: cifar10, size: 50000, test_size: 1000}
trainer: {max_epochs: 50, enable_progress_bar: false, enable_model_summary: false}
generalization: {runs: 32, twins: 16, checkpoints: 0, probe_pairs: 5000, max_time: null}
sweep:
  out: sweeps/full-cifar10
  pools: 5
  grid:
    - data.size: [250, 1000, 4000, 16000, 50000]
    - data.label_noise: [0.1, 0.3, 0.6]
    - trainer.max_epochs: [3, 10, 30, 100]
    - model.blocks: [4, 8, 20, 44]
    - model.dropout: [0.2, 0.5]
    - model.weight_decay: [0.1, 1, 5]
    - model.shift: [1, 2, 4]
