eqtrain_run: 1
config:
  steps: 6
  run_dir: /tmp/tmpeaaz6np3/paused/own
  log_every: 2
  eval_every: 2
  checkpoint_every: null
  checkpoint_seconds: 300.0
  keep_checkpoints: 3
  eval_at_start: false
  best_metric: null
  best_mode: null
  patience: null
  use_ema: true
  max_nonfinite: 10
  init_weights: null
  fuse: 1
  quiet: true
metadata:
  rate: 0.1
data: 007f28b95df5e6e6
versions:
  python: 3.11.7
  eqtrain: 0.1.0
  jax: 0.10.2
  jaxlib: 0.10.2
  equinox: 0.13.8
  optax: 0.2.9
  orbax-checkpoint: 0.12.13
  numpy: 2.4.6
