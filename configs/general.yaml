# The general estimator, trained on from general_v1 on synthetic sound alone. Its last.ckpt is checkpoints/general.ckpt.
name: general
weights: general_v1
monitor: cross_entropy
network:
  class_path: tdoanet.networks.general.GeneralNetwork
  init_args:
    odd_part: true
data:
  class_path: tdoanet.training.scenes.SceneDataModule
  init_args:
    samples: 24000
    seed: 1
optimizer:
  method: muon
  learning_rate: 0.0015
  weight_decay: 0.03
  schedule: one_cycle
  warmup: 0.01
trainer:
  max_epochs: 7
  gradient_clip_val: 2.0
  precision: auto # bf16-mixed, as the shipped weights were trained, where the device has those instructions; else 32
  log_every_n_steps: 50
