# Gap and bounds against n (half of `size`), label noise and epochs.
model: gencallbacks.models.CNN
data:
  class_path: gencallbacks.data.Images
  init_args: {source: cifar10, size: 2000, test_size: 1000}
trainer: {max_epochs: 20, enable_progress_bar: false, enable_model_summary: false}
generalization: {runs: 8, twins: 2, checkpoints: 0, probe_pairs: 2000, match: epochs, max_time: null}
sweep:
  out: sweeps/cifar10-trends
  pools: 2
  grid:
    - data.size: [250, 800, 2000, 4000]
    - data.label_noise: [0.3, 0.6]
    - trainer.max_epochs: [3, 8, 30]
