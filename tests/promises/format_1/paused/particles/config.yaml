eqtrain_run: 1
recipe: particles
config:
  steps: 4
  run_dir: /tmp/tmpeaaz6np3/paused/particles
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
  batch_size: 1
  seed: 0
  workers: 0
  optimizer:
    name: adamw
    learning_rate: 0.05
    reference_batch_size: null
    schedule: exponential
    warmup: 0
    horizon: null
    final_rate: 0.0
    decay_factor: 0.02
    weight_decay: 0.0
    no_decay: []
    clip_norm: 1.0
    momentum: 0.9
    beta2: 0.999
    epsilon: 1.0e-08
  accumulate: 1
  precision: f32
  precision_overrides: {}
  loss_scale:
    mode: auto
    initial: 32768.0
    period: 2000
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
  data: null
  scene:
    low:
    - 0.0
    - 0.0
    high:
    - 1.0
    - 1.0
    periodic: true
    radius: 0.08
    force: null
    force_file: null
    velocity_mean:
    - 4.372134671032898e-06
    - 1.4376653014676098e-05
    velocity_std:
    - 0.005937585006332426
    - 0.0059366810374182144
    acceleration_mean:
    - 4.5998794422909365e-07
    - 1.432938113551548e-06
    acceleration_std:
    - 0.000361942432879592
    - 0.00036190830657501345
    spacing: 0.04862
    frame_time: 0.02
  features:
    history: 6
    noise: 0.0003
    isotropic: false
    magnitudes: false
  model:
    name: gns
    depth: 1
    width: 4
    mlp_layers: 2
    embedding: 16
    steer_by: mean
    instance_norm: false
  loss:
    acceleration: 1.0
    velocity: 0.0
    position: 0.0
  pushforward:
    after:
    - -1
    - 2000
    unrolls:
    - 0
    - 1
    weights:
    - 9
    - 1
  rollout:
    frames: 2
    count: 1
    batch_size: null
    metrics:
    - mse
    stride: 10
    save: []
  float64: false
  spare_capacity: 0.05
given:
  steps: 4
  run_dir: /tmp/tmpeaaz6np3/paused/particles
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
  batch_size: 1
  seed: 0
  workers: 0
  optimizer:
    name: adamw
    learning_rate: 0.05
    reference_batch_size: null
    schedule: exponential
    warmup: 0
    horizon: null
    final_rate: 0.0
    decay_factor: 0.02
    weight_decay: 0.0
    no_decay: []
    clip_norm: 1.0
    momentum: 0.9
    beta2: 0.999
    epsilon: 1.0e-08
  accumulate: 1
  precision: f32
  precision_overrides: {}
  loss_scale:
    mode: auto
    initial: 32768.0
    period: 2000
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
  data: null
  scene:
    low: null
    high: null
    periodic: null
    radius: null
    force: null
    force_file: null
    velocity_mean: null
    velocity_std: null
    acceleration_mean: null
    acceleration_std: null
    spacing: null
    frame_time: null
  features:
    history: 6
    noise: 0.0003
    isotropic: false
    magnitudes: false
  model:
    name: gns
    depth: 1
    width: 4
    mlp_layers: 2
    embedding: 16
    steer_by: mean
    instance_norm: false
  loss:
    acceleration: 1.0
    velocity: 0.0
    position: 0.0
  pushforward:
    after:
    - -1
    - 2000
    unrolls:
    - 0
    - 1
    weights:
    - 9
    - 1
  rollout:
    frames: 2
    count: 1
    batch_size: null
    metrics:
    - mse
    stride: 10
    save: []
  float64: false
  spare_capacity: 0.05
data: e467bb41b5369163
versions:
  python: 3.11.7
  eqtrain: 0.1.0
  jax: 0.10.2
  jaxlib: 0.10.2
  equinox: 0.13.8
  optax: 0.2.9
  orbax-checkpoint: 0.12.13
  numpy: 2.4.6
