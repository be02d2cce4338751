# Do the information and the gap shrink with depth? H is 2 to 4 without residual blocks, and 6 to 14 with them.
model: gencallbacks.models.CNN
data:
  class_path: gencallbacks.data.Images
  init_args: {source: cifar10, size: 2000, test_size: 1000}
trainer: {max_epochs: 20, enable_progress_bar: false, enable_model_summary: false}
generalization: {runs: 8, twins: 0, checkpoints: 0, probe_pairs: 2000, match: epochs, max_time: null}
sweep:
  out: sweeps/cifar10-depth
  grid:
    - model.widths: [[16], [16, 32], [16, 32, 32]]
    - model.blocks: [2, 6, 10]
