# Logistic regression on MNIST, 4 against 9: a learner on which the transport bound says something.
seed_everything: 0
model:
  class_path: gencallbacks.models.Logistic
  init_args:
    lr: 4
    weight_decay: 1e-3
data:
  class_path: gencallbacks.data.Features
  init_args:
    source: mnist
    root: data
    classes: [4, 9]
    size: 3600 # Each run trains on half of these: n = 1800.
    batch_size: 200
trainer:
  max_epochs: 20
generalization:
  runs: 16
  twins: 64 # A few examples move the weights far more than the rest, so the mean distance needs many twins.
  checkpoints: 0
  K: 1 # The model scales each input to length 1 and has no bias. With more than two classes, K is 1.4143.
