# Trains a linear head on a frozen pretrained ResNet-18 on CIFAR-10. It reports on that model, and then studies the head.
# It needs the extra [timm].
# For image files: --data.source=folder --data.root=DIR
seed_everything: 0
model:
  class_path: gencallbacks.models.Logistic
  init_args:
    inputs: 512
    classes: 10
    lr: 4
    weight_decay: 1e-3
data:
  class_path: gencallbacks.data.Features
  init_args:
    network: resnet18.a1_in1k
    side: 64 # Small enough for a CPU. The network was trained on 224.
    source: cifar10
    root: data
    size: 4000 # Each run trains on half of these: n = 2000.
    test_size: 2000
    batch_size: 200
trainer:
  max_epochs: 20
generalization:
  runs: 16
  twins: 64
  checkpoints: 0
  K: 1.4143 # The root of 2: the model scales each input to length 1, and a margin is the difference of two logits.
