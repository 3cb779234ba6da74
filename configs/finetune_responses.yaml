# Fine-tunes the general estimator, or any network that --weights names, on measured room responses:
#   python train.py --config configs/finetune_responses.yaml --data.responses PATH --data.sounds FOLDER
name: finetune
weights: general
monitor: cross_entropy
data:
  class_path: tdoanet.training.sites.ResponseDataModule
  init_args:
    responses: responses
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
