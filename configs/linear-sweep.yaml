# The transport bound of linear.yaml against n (half of `size`) and weight decay.
model: gencallbacks.models.Logistic
data:
  class_path: gencallbacks.data.Features
  init_args: {source: mnist, classes: [4, 9], size: 3600, test_size: 1000, batch_size: 200}
trainer: {max_epochs: 20, enable_progress_bar: false, enable_model_summary: false}
generalization: {runs: 16, twins: 64, checkpoints: 0, max_time: null, K: 1}
sweep:
  out: sweeps/linear-sweep
  grid:
    data.size: [400, 1200, 3600, 10800]
    model.weight_decay: [0.0001, 0.001, 0.01]
