# Do the information and the gap shrink with depth? H is 2 to 12 without residual blocks, and 12 to 48 with them.
model: gencallbacks.models.MLP
data:
  class_path: gencallbacks.data.Images
  init_args: {source: mnist, size: 4000, test_size: 1000}
trainer: {max_epochs: 20, enable_progress_bar: false, enable_model_summary: false}
generalization: {runs: 8, twins: 0, checkpoints: 0, probe_pairs: 2000, match: epochs, max_time: null}
sweep:
  out: sweeps/mnist-depth
  pools: 2
  grid:
    - model.widths:
        - [64]
        - [64, 64]
        - [64, 64, 64]
        - [64, 64, 64, 64, 64]
        - [64, 64, 64, 64, 64, 64, 64]
        - [64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64]
    - model.blocks: [8, 20, 44]
