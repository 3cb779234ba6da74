# Fine-tunes the general estimator on your own sounds, played through simulated scenes:
#   python train.py --config configs/finetune_sounds.yaml --data.sounds FOLDER
name: finetune
weights: general
monitor: cross_entropy
data:
  class_path: tdoanet.training.scenes.SceneDataModule
  init_args:
    sounds: sounds
    samples: 2400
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
