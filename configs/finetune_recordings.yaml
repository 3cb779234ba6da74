# Fine-tunes the general estimator on your multichannel recordings with known delays:
#   python train.py --config configs/finetune_recordings.yaml --data.labels TABLE
name: finetune
weights: general
monitor: cross_entropy
data:
  class_path: tdoanet.training.recordings.RecordingDataModule
  init_args:
    labels: labels.csv
optimizer:
  method: muon
  learning_rate: 0.0005
  weight_decay: 0.0
  schedule: one_cycle
  warmup: 0.05
trainer:
  max_epochs: 4
  gradient_clip_val: 2.0
  log_every_n_steps: 50
