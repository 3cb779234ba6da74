# The first stage of the general estimator, from synthetic sound alone: the recipe of checkpoints/general_v1.ckpt.
name: general_v1
monitor: cross_entropy
network:
  class_path: tdoanet.networks.general.GeneralNetwork
data:
  class_path: tdoanet.training.scenes.SceneDataModule
optimizer:
  method: muon
  learning_rate: 0.004
  weight_decay: 0.03
  schedule: one_cycle
  warmup: 0.01
trainer:
  max_epochs: 28
  gradient_clip_val: 2.0
  precision: auto # bf16-mixed, as the shipped weights were trained, where the device has those instructions; else 32
  log_every_n_steps: 50
