# Gap and bounds against n (half of `size`), label noise and epochs.
model: gencallbacks.models.MLP
data:
  class_path: gencallbacks.data.Images
  init_args: {source: mnist, size: 4000, test_size: 1000}
trainer: {max_epochs: 20, enable_progress_bar: false, enable_model_summary: false}
generalization: {runs: 8, twins: 2, checkpoints: 0, probe_pairs: 2000, match: epochs, max_time: null}
sweep:
  out: sweeps/mnist-trends
  pools: 2
  grid:
    - data.size: [250, 1000, 4000, 16000, 60000]
    - data.label_noise: [0.1, 0.3, 0.6]
    - trainer.max_epochs: [1, 3, 8, 50]
