eqtrain_run: 1
recipe: vae
config:
  steps: 4
  run_dir: /tmp/tmpeaaz6np3/paused/vae
  log_every: 1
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
  batch_size: 4
  seed: 0
  workers: 0
  optimizer:
    name: adamw
    learning_rate: 0.05
    reference_batch_size: null
    schedule: cosine
    warmup: 0
    horizon: null
    final_rate: 3.0e-05
    decay_factor: 0.1
    weight_decay: 0.01
    no_decay: []
    clip_norm: null
    momentum: 0.9
    beta2: 0.999
    epsilon: 1.0e-08
  accumulate: 1
  precision: f32
  precision_overrides: {}
  loss_scale:
    mode: auto
    initial: 32768.0
    period: 100
    minimum: 1.0
  ema: null
  skip_nonfinite: true
  freeze: []
  per_layer_norms: false
  devices: 1
  layout: data_parallel
  model_axis_size: 1
  sharding_rules: {}
  wandb:
    project: null
    entity: null
    name: null
    folder: null
    mode: null
  data: /tmp/tmpeaaz6np3/images.h5
  read:
    image_column: null
    image_folder: null
    group_column: null
    pixel_range: null
    channels_first: null
    decimal: null
    skip_bad_rows: false
    replace_unreadable: false
  valid_fraction: 0.1
  image_size:
  - 4
  - 4
  channels: 3
  model:
    encoder_widths:
    - 2
    encoder_strides:
    - 2
    decoder_widths:
    - 2
    decoder_strides:
    - 2
    latent_channels: 1
    dropout: 0.0
  alpha: 0.95
  kl_warmup: 0
given:
  steps: 4
  run_dir: /tmp/tmpeaaz6np3/paused/vae
  log_every: 1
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
  batch_size: 4
  seed: 0
  workers: 0
  optimizer:
    name: adamw
    learning_rate: 0.05
    reference_batch_size: null
    schedule: cosine
    warmup: 0
    horizon: null
    final_rate: 3.0e-05
    decay_factor: 0.1
    weight_decay: 0.01
    no_decay: []
    clip_norm: null
    momentum: 0.9
    beta2: 0.999
    epsilon: 1.0e-08
  accumulate: 1
  precision: f32
  precision_overrides: {}
  loss_scale:
    mode: auto
    initial: 32768.0
    period: 100
    minimum: 1.0
  ema: null
  skip_nonfinite: true
  freeze: []
  per_layer_norms: false
  devices: 1
  layout: data_parallel
  model_axis_size: 1
  sharding_rules: {}
  wandb:
    project: null
    entity: null
    name: null
    folder: null
    mode: null
  data: /tmp/tmpeaaz6np3/images.h5
  read:
    image_column: null
    image_folder: null
    group_column: null
    pixel_range: null
    channels_first: null
    decimal: null
    skip_bad_rows: false
    replace_unreadable: false
  valid_fraction: 0.1
  image_size:
  - 4
  - 4
  channels: null
  model:
    encoder_widths:
    - 2
    encoder_strides:
    - 2
    decoder_widths:
    - 2
    decoder_strides:
    - 2
    latent_channels: 1
    dropout: 0.0
  alpha: 0.95
  kl_warmup: 0
data: 32608b3111863d26
versions:
  python: 3.11.7
  eqtrain: 0.1.0
  jax: 0.10.2
  jaxlib: 0.10.2
  equinox: 0.13.8
  optax: 0.2.9
  orbax-checkpoint: 0.12.13
  numpy: 2.4.6
