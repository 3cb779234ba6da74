name: chirp_mlp
seed: 0
monitor: error_mean
compile: false
network:
  class_path: tdoanet.networks.ChirpMLP
  init_args:
    hidden_units: 8
    inputs: concatenation
    l2: 0.001
    sparsity: 0.0001
    sparsity_target: 0.05
    frame: 16
    sample_rate: 16000.0
    max_lag: 7
data:
  class_path: tdoanet.training.ChirpDataModule
  init_args:
    dataset: 2
    batch_size: 10
    samples: 500
    validation_samples: 50
    test_samples: 50
    seed: 0
    num_workers: 0
    recipe:
      frame: 16
      sample_rate: 16000.0
      top_frequency: 500.0
      min_duration: 8
      max_duration: 8
      max_lag: 7
      attenuation:
      - 1.0
      - 1.0
      decay_time: 0.0
      direct_to_reverberant: 0.0
      noise_correlation: 0.0
      max_shift: 0
optimizer:
  method: muon
  learning_rate: 0.02
  momentum: 0.9
  weight_decay: 1.0e-07
  schedule: one_cycle
  warmup: 0.1
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  fast_dev_run: false
  max_epochs: 2
  max_steps: -1
  overfit_batches: 0.0
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 200
  enable_model_summary: false
  accumulate_grad_batches: 1
  inference_mode: true
  use_distributed_sampler: true
  detect_anomaly: false
  barebones: false
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
  logger: false
