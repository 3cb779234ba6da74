# The paper's study: 19 learning rates on each of the eight sets, as 152 nets that are trained together.
name: sweep
sweep:
  datasets: [1, 2, 3, 4, 5, 6, 7, 8]
  learning_rates: [0.001, 0.00141, 0.00199, 0.00282, 0.00398, 0.00562, 0.00794, 0.0112, 0.0158, 0.0224,
                   0.0316, 0.0446, 0.063, 0.089, 0.126, 0.177, 0.251, 0.354, 0.5]
trainer:
  max_epochs: 100
  log_every_n_steps: 2000
