# The paper's network on the varying-noise set, for the full 100 epochs. This trained checkpoints/chirp_mlp.ckpt.
name: paper
network:
  class_path: ChirpMLP
  init_args:
    hidden_units: 30
    inputs: concatenation
    l2: 1.0e-3
    sparsity: 1.0e-4
    sparsity_target: 0.05
data:
  class_path: ChirpDataModule
  init_args:
    dataset: 8
    batch_size: 100
    samples: 400000
optimizer:
  method: sgd
  learning_rate: 0.01
  momentum: 0.9
  weight_decay: 1.0e-7
trainer:
  max_epochs: 100
