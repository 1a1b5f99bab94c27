eqtrain: [check]
eqtrain check: [--output, --seconds, --width, --overwrite, --no-overwrite, needs nothing, output=eqtrain-check.json,
  seconds=10.0, width=None, overwrite=False]
eqtrain classify train: [--partial-weights, --no-partial-weights, --rate-of, --fsdp-within, --plan,
  --optimizer.plateau-patience, partial_weights=False, rate_of=None, optimizer.schedule takes plateau,
  optimizer.plateau_patience=10, fsdp_within=None, fsdp_within takes node, plan=None]
eqtrain classify train --preset finetune: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  fsdp_within=None, plan=None]
eqtrain classify train --preset original: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  fsdp_within=None, plan=None]
eqtrain particles train: [--partial-weights, --no-partial-weights, --rate-of, --fsdp-within, --plan,
  --optimizer.plateau-patience, partial_weights=False, rate_of=None, optimizer.schedule takes plateau,
  optimizer.plateau_patience=10, fsdp_within=None, fsdp_within takes node, plan=None]
eqtrain particles train --preset egnn: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  fsdp_within=None, plan=None]
eqtrain particles train --preset original: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  fsdp_within=None, plan=None]
eqtrain particles train --preset painn: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  fsdp_within=None, plan=None]
eqtrain particles train --preset segnn: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  fsdp_within=None, plan=None]
eqtrain regress train: [--partial-weights, --no-partial-weights, --rate-of, --fsdp-within, --plan,
  --optimizer.plateau-patience, partial_weights=False, rate_of=None, optimizer.schedule takes plateau,
  optimizer.plateau_patience=10, fsdp_within=None, fsdp_within takes node, plan=None]
eqtrain regress train --preset original: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  fsdp_within=None, plan=None]
eqtrain superres train: [--partial-weights, --no-partial-weights, --rate-of, --fsdp-within, --plan,
  --optimizer.plateau-patience, partial_weights=False, rate_of=None, optimizer.schedule takes plateau,
  optimizer.plateau_patience=10, fsdp_within=None, fsdp_within takes node, plan=None]
eqtrain superres train --preset original: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  fsdp_within=None, plan=None]
eqtrain vae train: [--partial-weights, --no-partial-weights, --rate-of, --fsdp-within, --plan, --optimizer.plateau-patience,
  partial_weights=False, rate_of=None, optimizer.schedule takes plateau, optimizer.plateau_patience=10,
  fsdp_within=None, fsdp_within takes node, plan=None]
eqtrain vae train --preset original: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  fsdp_within=None, plan=None]
eqtrain.Context: [has ema_model]
eqtrain.Event: [has replace]
eqtrain.Event.replace: [needs self state, 0.self, 1.state]
eqtrain.FitConfig: [has partial_weights, has rate_of, free_on_resume has partial_weights, free_on_resume
    has rate_of, partial_weights=False, rate_of=None]
eqtrain.Layout: [has fsdp_axis, has fsdp_shards, has is_virtual, has platform, fsdp_axis=None]
eqtrain.OptimizerConfig: [has plateau_patience, schedule takes plateau, plateau_patience=10]
eqtrain.Phase: [has batches, has retry, has step, needs nothing, 0.step=None, 1.batches=None, retry=None]
eqtrain.Plan: [has capacity, has compiled, has fits, has flops, has memory, has seconds, has sent,
  needs fits memory capacity sent flops seconds compiled _title _bottleneck _notes, fits, memory,
  capacity, sent, flops, seconds, compiled, _title, _bottleneck, _notes]
eqtrain.Precision: [has frozen, frozen=None]
eqtrain.ReduceOnPlateau: [has __call__, has factor, has load_state_dict, has metric, has min_rate,
  has mode, has patience, has reset, has state_dict, has threshold, needs nothing, 0.metric='loss',
  1.factor=0.1, 2.patience=10, mode=None, mode takes min, mode takes max, threshold=0.0, min_rate=0.0]
eqtrain.ReduceOnPlateau.__call__: [needs self event, 0.self, 1.event]
eqtrain.ReduceOnPlateau.load_state_dict: [needs self state, 0.self, 1.state]
eqtrain.ReduceOnPlateau.reset: [needs self, 0.self]
eqtrain.ReduceOnPlateau.state_dict: [needs self, 0.self]
eqtrain.Step: [has adopt]
eqtrain.Step.adopt: [needs self state, 0.self, 1.state]
eqtrain.TrainConfig: [has fsdp_within, has partial_weights, has plan, has rate_of, free_on_resume
    has fsdp_within, free_on_resume has partial_weights, free_on_resume has plan, free_on_resume has
    rate_of, launch_only has plan, partial_weights=False, rate_of=None, optimizer.schedule takes plateau,
  optimizer.plateau_patience=10, fsdp_within=None, fsdp_within takes node, plan=None]
eqtrain.alternate: [repeats=None]
eqtrain.ensemble: [needs step size, 0.step, 1.size, hyperparams=None]
eqtrain.fit: [phases=None]
eqtrain.fsdp: [within=None, within takes node]
eqtrain.init_distributed: [heartbeat_timeout_seconds=20]
eqtrain.kit.ImageTrainConfig: [has fsdp_within, has partial_weights, has plan, has rate_of, free_on_resume
    has fsdp_within, free_on_resume has partial_weights, free_on_resume has plan, free_on_resume has
    rate_of, launch_only has plan, partial_weights=False, rate_of=None, optimizer.schedule takes plateau,
  optimizer.plateau_patience=10, fsdp_within=None, fsdp_within takes node, plan=None]
eqtrain.load_weights: [rename=None, only=None, cast=None, quiet=False]
eqtrain.member: [needs state index, 0.state, 1.index]
eqtrain.ops.attention: [needs q k v, 0.q, 1.k, 2.v, causal=False, mask=None]
eqtrain.ops.linear_cross_entropy: [needs hidden weight labels, 0.hidden, 1.weight, 2.labels]
eqtrain.ops.scan_layers: [needs layers x, 0.layers, 1.x, '*args', remat=True]
eqtrain.plan: [needs step build batch, 0.step, 1.build, 2.batch, config=None]
eqtrain.virtual_devices: [needs kind count, 0.kind, 1.count]
eqtrain.vision.conv_transpose: [needs x weight stride, 0.x, 1.weight, 2.stride]
eqtrain.vision.map_pixels: [needs fn pixels width, 0.fn, 1.pixels, width]
