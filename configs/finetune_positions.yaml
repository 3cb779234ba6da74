# Fine-tunes the general estimator, or any network that --weights names, on recordings with known sources:
#   python train.py --config configs/finetune_positions.yaml --data.truth TABLE --data.sensors TABLE
name: finetune
weights: general
monitor: cross_entropy
data:
  class_path: tdoanet.training.sites.TruthDataModule
  init_args:
    truth: truth.csv
    sensors: sensors.csv
optimizer:
  method: muon
  learning_rate: 0.0005
  weight_decay: 0.0
  schedule: one_cycle
  warmup: 0.05
trainer:
  max_epochs: 4
  gradient_clip_val: 2.0
  log_every_n_steps: 20
