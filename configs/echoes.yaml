# The position model behind `auto`, on synthetic sound alone. Its last.ckpt is checkpoints/echoes.ckpt.
name: echoes
weights: general
monitor: cross_entropy
network:
  class_path: tdoanet.networks.echoes.EchoNetwork
data:
  class_path: tdoanet.training.arrays.ArrayDataModule
  init_args:
    sensors: [5, 7]
    sources: [1, 2]
    position_std: 0.015
    samples: 4000
    validation_samples: 240
    test_samples: 240
optimizer:
  method: adamw
  learning_rate: 0.01
  weight_decay: 0.0
  schedule: one_cycle
  warmup: 0.1
trainer:
  max_epochs: 4
  gradient_clip_val: 2.0
  log_every_n_steps: 50
