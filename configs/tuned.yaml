# A learned bank of matched filters, on the same varying-noise set. This trained checkpoints/chirp_tuned.ckpt.
name: tuned
network:
  class_path: ChirpFilterBank
data:
  class_path: ChirpDataModule
  init_args:
    dataset: 8
    batch_size: 256
    validation_samples: 5000
    test_samples: 5000
optimizer:
  method: adamw
  learning_rate: 0.03
  weight_decay: 0.0
  schedule: one_cycle
  warmup: 0.05
trainer:
  max_epochs: 2
  log_every_n_steps: 50
