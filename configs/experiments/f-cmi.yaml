# The f-CMI table of Harutyunyan, Raginsky, Ver Steeg and Galstyan (2021): MNIST, 4 against 9.
model: gencallbacks.models.BatchNormCNN
data:
  class_path: gencallbacks.data.Images
  init_args: {source: mnist, size: 150, test_size: 1000, classes: [4, 9], batch_size: 128}
trainer: {max_epochs: 200, enable_progress_bar: false, enable_model_summary: false}
generalization: {runs: 30, twins: 0, checkpoints: 0, match: epochs, max_time: null, engine: workers}
sweep:
  out: sweeps/f-cmi
  pools: 3
  grid:
    - data.size: [150, 500]
