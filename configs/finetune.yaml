# Fine-tunes all of a pretrained ResNet-18 on CIFAR-10, and reports on that model without training a copy.
# It needs the extra [timm]. finetune-head.yaml studies a head on the same network.
# For image files: --data.source=folder --data.root=DIR
seed_everything: 0
model:
  class_path: gencallbacks.models.Pretrained
  init_args:
    network: resnet18.a1_in1k
    side: 64 # Small enough for a CPU. The network was trained on 224.
    lr: 1e-3
data:
  class_path: gencallbacks.data.Images
  init_args:
    source: cifar10
    root: data
    size: 2000
    test_size: 2000
    batch_size: 64
trainer:
  max_epochs: 3
generalization:
  runs: 0
