eqtrain: [vae, classify, regress, superres, particles, resume, export, plot, inspect, pack]
eqtrain classify evaluate: [--weights, --confusion, needs run_dir, 0/run_dir, 1/data=None, weights='best',
  weights takes best, weights takes last, weights takes raw, confusion=None]
eqtrain classify predict: [--top, --weights, --output, needs run_dir images, 0/run_dir, 1/images,
  top=5, weights='best', weights takes best, weights takes last, weights takes raw, output=None]
eqtrain classify train: [--config, --preset, --steps, --run-dir, --log-every, --eval-every, --checkpoint-every,
  --checkpoint-seconds, --keep-checkpoints, --stop-at, --eval-at-start, --no-eval-at-start, --best-metric,
  --best-mode, --patience, --use-ema, --no-use-ema, --max-nonfinite, --init-weights, --accept-changes,
  --no-accept-changes, --fuse, --profile, --debug, --no-debug, --quiet, --no-quiet, --batch-size,
  --seed, --workers, --accumulate, --precision, --precision-overrides, --ema, --skip-nonfinite, --no-skip-nonfinite,
  --freeze, --per-layer-norms, --no-per-layer-norms, --devices, --layout, --model-axis-size, --sharding-rules,
  --data, --valid-fraction, --image-size, --channels, --label-column, --classes, --label-smoothing,
  --optimizer.name, --optimizer.learning-rate, --optimizer.reference-batch-size, --optimizer.schedule,
  --optimizer.warmup, --optimizer.horizon, --optimizer.final-rate, --optimizer.decay-factor, --optimizer.weight-decay,
  --optimizer.no-decay, --optimizer.clip-norm, --optimizer.momentum, --optimizer.beta2, --optimizer.epsilon,
  --loss-scale.mode, --loss-scale.initial, --loss-scale.period, --loss-scale.minimum, --distributed.auto,
  --distributed.no-auto, --distributed.coordinator, --distributed.num-processes, --distributed.process-id,
  --distributed.local-devices, --wandb.project, --wandb.entity, --wandb.name, --wandb.folder, --wandb.mode,
  --read.image-column, --read.image-folder, --read.group-column, --read.pixel-range, --read.channels-first,
  --read.decimal, --read.skip-bad-rows, --read.no-skip-bad-rows, --read.replace-unreadable, --read.no-replace-unreadable,
  --model.name, --model.pretrained, --model.width, --model.depth, --model.heads, --model.patch-size,
  --model.dropout, --model.drop-path, --model.epsilon, --model.stem-stride, --model.symmetric-padding,
  --model.mean, --model.std, --model.crop, --model.interpolation, --augment.policy, --augment.crop-area,
  --augment.canvas, --augment.flip, --augment.no-flip, --augment.jitter, --augment.erase, --augment.mix-first,
  --augment.no-mix-first, steps=3000, run_dir=runs/classify, log_every=100, eval_every=1000, checkpoint_every=None,
  checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False, best_metric='top1',
  best_mode=None, best_mode takes min, best_mode takes max, patience=None, use_ema=True, max_nonfinite=10,
  init_weights=None, accept_changes=False, profile=None, debug=False, quiet=False, batch_size=64,
  seed=0, workers=None, optimizer.name='adamw', optimizer.name takes adamw, optimizer.name takes sgd,
  optimizer.learning_rate=0.003, optimizer.reference_batch_size=64, optimizer.schedule='cosine', optimizer.schedule
    takes constant, optimizer.schedule takes cosine, optimizer.schedule takes exponential, optimizer.warmup=100,
  optimizer.horizon=None, optimizer.final_rate=1e-05, optimizer.decay_factor=0.1, optimizer.weight_decay=0.05,
  'optimizer.no_decay=(''norms'', ''biases'')', optimizer.no_decay takes norms, optimizer.no_decay
    takes biases, optimizer.clip_norm=None, optimizer.momentum=0.9, optimizer.beta2=0.999, optimizer.epsilon=1e-08,
  accumulate=1, precision='f32', 'precision_overrides={}', loss_scale.mode='auto', loss_scale.mode
    takes auto, loss_scale.mode takes none, loss_scale.mode takes static, loss_scale.mode takes dynamic,
  loss_scale.initial=32768.0, loss_scale.period=2000, loss_scale.minimum=1.0, ema=None, skip_nonfinite=True,
  freeze=(), per_layer_norms=False, devices=None, layout='data_parallel', layout takes data_parallel,
  layout takes fsdp, model_axis_size=1, 'sharding_rules={}', distributed.auto=False, distributed.coordinator=None,
  distributed.num_processes=None, distributed.process_id=None, distributed.local_devices=None, wandb.project=None,
  wandb.entity=None, wandb.name=None, wandb.folder=None, wandb.mode=None, wandb.mode takes online,
  wandb.mode takes offline, data=None, read.image_column=None, read.image_folder=None, read.group_column=None,
  read.pixel_range=None, read.channels_first=None, read.decimal=None, read.decimal takes ., 'read.decimal
    takes ,', read.skip_bad_rows=False, read.replace_unreadable=False, valid_fraction=0.1, image_size=None,
  channels=None, channels takes 1, channels takes 3, label_column=None, classes=None, model.pretrained=None,
  model.width=None, model.depth=None, model.heads=None, model.patch_size=None, model.dropout=None,
  model.drop_path=None, model.epsilon=None, model.stem_stride=None, model.stem_stride takes 1, model.stem_stride
    takes 2, model.stem_stride takes 4, model.symmetric_padding=None, model.mean=None, model.std=None,
  model.crop=None, model.interpolation=None, model.interpolation takes bicubic, model.interpolation
    takes bilinear, augment.policy='none', augment.crop_area=None, augment.canvas=None, augment.flip=False,
  augment.jitter=0.0, augment.erase=0.0, augment.mix_first=False, label_smoothing=0.1]
eqtrain classify train --preset finetune: [steps='10ep', run_dir=runs/classify, log_every=100, eval_every='1ep',
  checkpoint_every=None, checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False,
  best_metric='top1', best_mode=None, patience=None, use_ema=True, max_nonfinite=10, init_weights=None,
  accept_changes=False, profile=None, debug=False, quiet=False, batch_size=32, seed=0, workers=None,
  optimizer.name='adamw', optimizer.reference_batch_size=64, optimizer.schedule='cosine', optimizer.warmup='1ep',
  optimizer.horizon=None, optimizer.final_rate=1e-05, optimizer.decay_factor=0.1, optimizer.weight_decay=0.05,
  'optimizer.no_decay=(''norms'', ''biases'')', optimizer.clip_norm=None, optimizer.momentum=0.9,
  optimizer.beta2=0.999, optimizer.epsilon=1e-08, accumulate=1, precision='f32', 'precision_overrides={}',
  loss_scale.mode='auto', loss_scale.initial=32768.0, loss_scale.period=2000, loss_scale.minimum=1.0,
  ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False, devices=None, layout='data_parallel',
  model_axis_size=1, 'sharding_rules={}', distributed.auto=False, distributed.coordinator=None, distributed.num_processes=None,
  distributed.process_id=None, distributed.local_devices=None, wandb.project=None, wandb.entity=None,
  wandb.name=None, wandb.folder=None, wandb.mode=None, data=None, read.image_column=None, read.image_folder=None,
  read.group_column=None, read.pixel_range=None, read.channels_first=None, read.decimal=None, read.skip_bad_rows=False,
  read.replace_unreadable=False, valid_fraction=0.1, image_size=None, channels=3, label_column=None,
  classes=None, model.name='resnet8', model.pretrained='timm/resnet18.a1_in1k', model.width=None,
  model.depth=None, model.heads=None, model.patch_size=None, model.dropout=None, model.drop_path=None,
  model.epsilon=None, model.stem_stride=None, model.symmetric_padding=None, model.mean=None, model.std=None,
  model.crop=None, model.interpolation=None, augment.policy='none', 'augment.crop_area=(0.35, 1.0)',
  augment.canvas=None, augment.flip=True, augment.jitter=0.0, augment.erase=0.0, augment.mix_first=False,
  label_smoothing=0.1]
eqtrain classify train --preset original: [steps='300ep', run_dir=runs/classify, log_every=100, eval_every='5ep',
  checkpoint_every='10ep', checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False,
  best_metric='top1', best_mode=None, patience=None, use_ema=True, max_nonfinite=10, init_weights=None,
  accept_changes=False, profile=None, debug=False, quiet=False, batch_size=32, seed=42, workers=None,
  optimizer.name='adamw', optimizer.learning_rate=0.0005, optimizer.reference_batch_size=512, optimizer.schedule='cosine',
  optimizer.warmup='5ep', optimizer.horizon=None, optimizer.final_rate=1e-05, optimizer.decay_factor=0.1,
  optimizer.weight_decay=0.0001, optimizer.no_decay=(), optimizer.clip_norm=None, optimizer.momentum=0.9,
  optimizer.beta2=0.999, optimizer.epsilon=1e-08, accumulate=1, precision='bf16', 'precision_overrides={}',
  loss_scale.mode='auto', loss_scale.initial=32768.0, loss_scale.period=2000, loss_scale.minimum=1.0,
  ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False, devices=None, layout='data_parallel',
  model_axis_size=1, 'sharding_rules={}', distributed.auto=False, distributed.coordinator=None, distributed.num_processes=None,
  distributed.process_id=None, distributed.local_devices=None, wandb.project=None, wandb.entity=None,
  wandb.name=None, wandb.folder=None, wandb.mode=None, data=None, read.image_column=None, read.image_folder=None,
  read.group_column=None, read.pixel_range=None, read.channels_first=None, read.decimal=None, read.skip_bad_rows=False,
  read.replace_unreadable=False, valid_fraction=0.1, 'image_size=(224, 224)', channels=3, label_column=None,
  classes=None, model.name='vit_b_patch16', model.pretrained=None, model.width=None, model.depth=None,
  model.heads=None, model.patch_size=None, model.dropout=None, model.drop_path=None, model.epsilon=None,
  model.stem_stride=None, model.symmetric_padding=None, 'model.mean=(0.485, 0.456, 0.406)', 'model.std=(0.229,
    0.224, 0.225)', model.crop='crop_resize', model.interpolation=None, augment.policy='cutmix_mixup_randaugment_405',
  'augment.crop_area=(0.08, 1.0)', augment.canvas=None, augment.flip=True, augment.jitter=0.0, augment.erase=0.0,
  augment.mix_first=False, label_smoothing=0.1]
eqtrain export: [--output, --weights, needs run_dir, 0/run_dir, output=None, weights='best', weights
    takes best, weights takes last, weights takes raw]
eqtrain inspect: [--json, --no-json, --sheet, --sample, --strict, --no-strict, --channels, --image-column,
  --label-column, --target-column, --group-column, --images-only, --no-images-only, --image-folder,
  --target-range, --decimal, --skip-bad-rows, --no-skip-bad-rows, --pixel-range, --channels-first,
  needs path, 0/path, json=False, sheet=None, sample=None, strict=False, reading=Options(), reading.channels=None,
  reading.image_column=None, reading.label_column=None, reading.target_column=None, reading.group_column=None,
  reading.images_only=False, reading.image_folder=None, reading.target_range=None, reading.decimal=None,
  reading.skip_bad_rows=False, reading.pixel_range=None, reading.channels_first=None]
eqtrain pack: [--size, --shorter-side, --skip-unreadable, --no-skip-unreadable, --overwrite, --no-overwrite,
  --channels, --image-column, --label-column, --target-column, --group-column, --images-only, --no-images-only,
  --image-folder, --target-range, --decimal, --skip-bad-rows, --no-skip-bad-rows, --pixel-range, --channels-first,
  needs source out, 0/source, 1/out, size=None, shorter_side=None, skip_unreadable=False, overwrite=False,
  reading=Options(), reading.channels=None, reading.image_column=None, reading.label_column=None,
  reading.target_column=None, reading.group_column=None, reading.images_only=False, reading.image_folder=None,
  reading.target_range=None, reading.decimal=None, reading.skip_bad_rows=False, reading.pixel_range=None,
  reading.channels_first=None]
eqtrain particles example: [needs folder, 0/folder]
eqtrain particles metadata: [--bounds, --periodic, --no-periodic, --radius, --frame-time, --force,
  --overwrite, --no-overwrite, needs data, 0/data, bounds=None, periodic=False, radius=None, frame_time=1.0,
  force=None, overwrite=False]
eqtrain particles rollout: [--split, --frames, --beyond, --count, --batch-size, --metrics, --stride,
  --save, --run-force-file, --no-run-force-file, --weights, --output, --overwrite, --no-overwrite,
  needs run_dir, 0/run_dir, 1/data=None, split='valid', split takes train, split takes valid, split
    takes test, frames=20, beyond=0, count=None, batch_size=None, 'metrics=(''mse'', ''mae'', ''e_kin'')',
  metrics takes mse, metrics takes mae, metrics takes e_kin, metrics takes sinkhorn, stride=1, 'save=(''h5'',)',
  save takes h5, save takes vtk, save takes pkl, save takes gif, run_force_file=False, weights='best',
  weights takes best, weights takes last, weights takes raw, output=None, overwrite=False]
eqtrain particles simulate: [--frames, --save, --run-force-file, --no-run-force-file, --weights, --output,
  --overwrite, --no-overwrite, needs run_dir scene, 0/run_dir, 1/scene, frames=100, 'save=(''h5'',
    ''gif'')', save takes h5, save takes vtk, save takes pkl, save takes gif, run_force_file=False,
  weights='best', weights takes best, weights takes last, weights takes raw, output=None, overwrite=False]
eqtrain particles train: [--config, --preset, --steps, --run-dir, --log-every, --eval-every, --checkpoint-every,
  --checkpoint-seconds, --keep-checkpoints, --stop-at, --eval-at-start, --no-eval-at-start, --best-metric,
  --best-mode, --patience, --use-ema, --no-use-ema, --max-nonfinite, --init-weights, --accept-changes,
  --no-accept-changes, --fuse, --profile, --debug, --no-debug, --quiet, --no-quiet, --batch-size,
  --seed, --workers, --accumulate, --precision, --precision-overrides, --ema, --skip-nonfinite, --no-skip-nonfinite,
  --freeze, --per-layer-norms, --no-per-layer-norms, --devices, --layout, --model-axis-size, --sharding-rules,
  --data, --run-force-file, --no-run-force-file, --float64, --no-float64, --spare-capacity, --optimizer.name,
  --optimizer.learning-rate, --optimizer.reference-batch-size, --optimizer.schedule, --optimizer.warmup,
  --optimizer.horizon, --optimizer.final-rate, --optimizer.decay-factor, --optimizer.weight-decay,
  --optimizer.no-decay, --optimizer.clip-norm, --optimizer.momentum, --optimizer.beta2, --optimizer.epsilon,
  --loss-scale.mode, --loss-scale.initial, --loss-scale.period, --loss-scale.minimum, --distributed.auto,
  --distributed.no-auto, --distributed.coordinator, --distributed.num-processes, --distributed.process-id,
  --distributed.local-devices, --wandb.project, --wandb.entity, --wandb.name, --wandb.folder, --wandb.mode,
  --scene.low, --scene.high, --scene.periodic, --scene.radius, --scene.force, --scene.force-file,
  --scene.velocity-mean, --scene.velocity-std, --scene.acceleration-mean, --scene.acceleration-std,
  --scene.spacing, --scene.frame-time, --features.history, --features.noise, --features.isotropic,
  --features.no-isotropic, --features.magnitudes, --features.no-magnitudes, --model.name, --model.depth,
  --model.width, --model.mlp-layers, --model.embedding, --model.steer-by, --model.instance-norm, --model.no-instance-norm,
  --loss.acceleration, --loss.velocity, --loss.position, --pushforward.after, --pushforward.unrolls,
  --pushforward.weights, --rollout.frames, --rollout.count, --rollout.batch-size, --rollout.metrics,
  --rollout.stride, --rollout.save, run_dir=runs/particles, log_every=500, eval_every=2000, checkpoint_every=None,
  checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False, best_metric=None,
  best_mode=None, best_mode takes min, best_mode takes max, patience=None, use_ema=True, max_nonfinite=10,
  init_weights=None, accept_changes=False, profile=None, debug=False, quiet=False, batch_size=1, seed=0,
  workers=None, optimizer.name takes adamw, optimizer.name takes sgd, optimizer.learning_rate=0.002,
  optimizer.reference_batch_size=None, optimizer.schedule takes constant, optimizer.schedule takes
    cosine, optimizer.schedule takes exponential, optimizer.horizon=None, optimizer.final_rate=0.0,
  optimizer.decay_factor=0.02, optimizer.weight_decay=0.0, optimizer.no_decay=(), optimizer.no_decay
    takes norms, optimizer.no_decay takes biases, optimizer.clip_norm=1.0, optimizer.epsilon=1e-08,
  accumulate=1, precision='f32', 'precision_overrides={}', loss_scale.mode='auto', loss_scale.mode
    takes auto, loss_scale.mode takes none, loss_scale.mode takes static, loss_scale.mode takes dynamic,
  loss_scale.initial=32768.0, loss_scale.period=2000, loss_scale.minimum=1.0, ema=None, skip_nonfinite=True,
  freeze=(), per_layer_norms=False, devices=None, layout='data_parallel', layout takes data_parallel,
  layout takes fsdp, model_axis_size=1, 'sharding_rules={}', distributed.auto=False, distributed.coordinator=None,
  distributed.num_processes=None, distributed.process_id=None, distributed.local_devices=None, wandb.project=None,
  wandb.entity=None, wandb.name=None, wandb.folder=None, wandb.mode=None, wandb.mode takes online,
  wandb.mode takes offline, data=None, run_force_file=False, scene.low=None, scene.high=None, scene.periodic=None,
  scene.radius=None, scene.force=None, scene.force_file=None, scene.velocity_mean=None, scene.velocity_std=None,
  scene.acceleration_mean=None, scene.acceleration_std=None, scene.spacing=None, scene.frame_time=None,
  features.history=6, features.noise=0.0003, features.isotropic=False, features.magnitudes=False,
  model.name='gns', model.name takes gns, model.name takes segnn, model.name takes egnn, model.name
    takes painn, model.name takes linear, model.depth=3, model.width=48, model.mlp_layers=2, model.embedding=16,
  model.steer_by='mean', model.steer_by takes mean, model.steer_by takes newest, model.instance_norm=False,
  loss.acceleration=1.0, loss.velocity=0.0, loss.position=0.0, 'pushforward.after=(-1, 2000)', 'pushforward.unrolls=(0,
    1)', 'pushforward.weights=(9, 1)', rollout.frames=20, rollout.count=50, rollout.batch_size=None,
  'rollout.metrics=(''mse'',)', rollout.metrics takes mse, rollout.metrics takes mae, rollout.metrics
    takes e_kin, rollout.metrics takes sinkhorn, rollout.stride=10, rollout.save=(), rollout.save
    takes h5, rollout.save takes vtk, rollout.save takes pkl, rollout.save takes gif, float64=False,
  spare_capacity=0.05]
eqtrain particles train --preset egnn: [steps=500000, run_dir=runs/particles, log_every=1000, eval_every=10000,
  checkpoint_every=10000, checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False,
  best_metric=None, best_mode=None, patience=None, use_ema=True, max_nonfinite=10, init_weights=None,
  accept_changes=False, profile=None, debug=False, quiet=False, batch_size=1, seed=0, workers=None,
  optimizer.name='adamw', optimizer.learning_rate=0.0001, optimizer.reference_batch_size=None, optimizer.schedule='exponential',
  optimizer.warmup=0, optimizer.horizon=100000, optimizer.final_rate=1e-06, optimizer.decay_factor=0.1,
  optimizer.weight_decay=1e-08, optimizer.no_decay=(), optimizer.clip_norm=None, optimizer.momentum=0.9,
  optimizer.beta2=0.999, optimizer.epsilon=1e-08, accumulate=1, precision='f32', 'precision_overrides={}',
  loss_scale.mode='auto', loss_scale.initial=32768.0, loss_scale.period=2000, loss_scale.minimum=1.0,
  ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False, devices=None, layout='data_parallel',
  model_axis_size=1, 'sharding_rules={}', distributed.auto=False, distributed.coordinator=None, distributed.num_processes=None,
  distributed.process_id=None, distributed.local_devices=None, wandb.project=None, wandb.entity=None,
  wandb.name=None, wandb.folder=None, wandb.mode=None, data=None, run_force_file=False, scene.low=None,
  scene.high=None, scene.periodic=None, scene.radius=None, scene.force=None, scene.force_file=None,
  scene.velocity_mean=None, scene.velocity_std=None, scene.acceleration_mean=None, scene.acceleration_std=None,
  scene.spacing=None, scene.frame_time=None, features.history=6, features.noise=0.0003, features.isotropic=True,
  features.magnitudes=True, model.name='egnn', model.depth=5, model.width=128, model.mlp_layers=2,
  model.embedding=16, model.steer_by='mean', model.instance_norm=False, loss.acceleration=0, loss.velocity=0.0,
  loss.position=1, 'pushforward.after=(-1, 20000, 300000, 400000)', 'pushforward.unrolls=(0, 1, 2,
    3)', 'pushforward.weights=(18, 2, 1, 1)', rollout.frames=20, rollout.count=50, rollout.batch_size=None,
  'rollout.metrics=(''mse'',)', rollout.stride=10, rollout.save=(), float64=True, spare_capacity=0.05]
eqtrain particles train --preset original: [steps=500000, run_dir=runs/particles, log_every=1000,
  eval_every=10000, checkpoint_every=10000, checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None,
  eval_at_start=False, best_metric=None, best_mode=None, patience=None, use_ema=True, max_nonfinite=10,
  init_weights=None, accept_changes=False, profile=None, debug=False, quiet=False, batch_size=1, seed=0,
  workers=None, optimizer.name='adamw', optimizer.learning_rate=0.0005, optimizer.reference_batch_size=None,
  optimizer.schedule='exponential', optimizer.warmup=0, optimizer.horizon=100000, optimizer.final_rate=1e-06,
  optimizer.decay_factor=0.1, optimizer.weight_decay=1e-08, optimizer.no_decay=(), optimizer.clip_norm=None,
  optimizer.momentum=0.9, optimizer.beta2=0.999, optimizer.epsilon=1e-08, accumulate=1, precision='f32',
  'precision_overrides={}', loss_scale.mode='auto', loss_scale.initial=32768.0, loss_scale.period=2000,
  loss_scale.minimum=1.0, ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False, devices=None,
  layout='data_parallel', model_axis_size=1, 'sharding_rules={}', distributed.auto=False, distributed.coordinator=None,
  distributed.num_processes=None, distributed.process_id=None, distributed.local_devices=None, wandb.project=None,
  wandb.entity=None, wandb.name=None, wandb.folder=None, wandb.mode=None, data=None, run_force_file=False,
  scene.low=None, scene.high=None, scene.periodic=None, scene.radius=None, scene.force=None, scene.force_file=None,
  scene.velocity_mean=None, scene.velocity_std=None, scene.acceleration_mean=None, scene.acceleration_std=None,
  scene.spacing=None, scene.frame_time=None, features.history=6, features.noise=0.0003, features.isotropic=False,
  features.magnitudes=False, model.name='gns', model.depth=10, model.width=128, model.mlp_layers=2,
  model.embedding=16, model.steer_by='mean', model.instance_norm=False, loss.acceleration=1.0, loss.velocity=0.0,
  loss.position=0.0, 'pushforward.after=(-1, 20000, 300000, 400000)', 'pushforward.unrolls=(0, 1,
    2, 3)', 'pushforward.weights=(18, 2, 1, 1)', rollout.frames=20, rollout.count=50, rollout.batch_size=None,
  'rollout.metrics=(''mse'',)', rollout.stride=10, rollout.save=(), float64=True, spare_capacity=0.05]
eqtrain particles train --preset painn: [steps=500000, run_dir=runs/particles, log_every=1000, eval_every=10000,
  checkpoint_every=10000, checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False,
  best_metric=None, best_mode=None, patience=None, use_ema=True, max_nonfinite=10, init_weights=None,
  accept_changes=False, profile=None, debug=False, quiet=False, batch_size=1, seed=0, workers=None,
  optimizer.name='adamw', optimizer.learning_rate=0.0001, optimizer.reference_batch_size=None, optimizer.schedule='exponential',
  optimizer.warmup=0, optimizer.horizon=100000, optimizer.final_rate=1e-06, optimizer.decay_factor=0.1,
  optimizer.weight_decay=1e-08, optimizer.no_decay=(), optimizer.clip_norm=None, optimizer.momentum=0.9,
  optimizer.beta2=0.999, optimizer.epsilon=1e-08, accumulate=1, precision='f32', 'precision_overrides={}',
  loss_scale.mode='auto', loss_scale.initial=32768.0, loss_scale.period=2000, loss_scale.minimum=1.0,
  ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False, devices=None, layout='data_parallel',
  model_axis_size=1, 'sharding_rules={}', distributed.auto=False, distributed.coordinator=None, distributed.num_processes=None,
  distributed.process_id=None, distributed.local_devices=None, wandb.project=None, wandb.entity=None,
  wandb.name=None, wandb.folder=None, wandb.mode=None, data=None, run_force_file=False, scene.low=None,
  scene.high=None, scene.periodic=None, scene.radius=None, scene.force=None, scene.force_file=None,
  scene.velocity_mean=None, scene.velocity_std=None, scene.acceleration_mean=None, scene.acceleration_std=None,
  scene.spacing=None, scene.frame_time=None, features.history=6, features.noise=0.0003, features.isotropic=True,
  features.magnitudes=True, model.name='painn', model.depth=5, model.width=128, model.mlp_layers=2,
  model.embedding=16, model.steer_by='mean', model.instance_norm=False, loss.acceleration=1.0, loss.velocity=0.0,
  loss.position=0.0, 'pushforward.after=(-1, 20000, 300000, 400000)', 'pushforward.unrolls=(0, 1,
    2, 3)', 'pushforward.weights=(18, 2, 1, 1)', rollout.frames=20, rollout.count=50, rollout.batch_size=None,
  'rollout.metrics=(''mse'',)', rollout.stride=10, rollout.save=(), float64=True, spare_capacity=0.05]
eqtrain particles train --preset segnn: [steps=500000, run_dir=runs/particles, log_every=1000, eval_every=10000,
  checkpoint_every=10000, checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False,
  best_metric=None, best_mode=None, patience=None, use_ema=True, max_nonfinite=10, init_weights=None,
  accept_changes=False, profile=None, debug=False, quiet=False, batch_size=1, seed=0, workers=None,
  optimizer.name='adamw', optimizer.learning_rate=0.0005, optimizer.reference_batch_size=None, optimizer.schedule='exponential',
  optimizer.warmup=0, optimizer.horizon=100000, optimizer.final_rate=1e-06, optimizer.decay_factor=0.1,
  optimizer.weight_decay=1e-08, optimizer.no_decay=(), optimizer.clip_norm=None, optimizer.momentum=0.9,
  optimizer.beta2=0.999, optimizer.epsilon=1e-08, accumulate=1, precision='f32', 'precision_overrides={}',
  loss_scale.mode='auto', loss_scale.initial=32768.0, loss_scale.period=2000, loss_scale.minimum=1.0,
  ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False, devices=None, layout='data_parallel',
  model_axis_size=1, 'sharding_rules={}', distributed.auto=False, distributed.coordinator=None, distributed.num_processes=None,
  distributed.process_id=None, distributed.local_devices=None, wandb.project=None, wandb.entity=None,
  wandb.name=None, wandb.folder=None, wandb.mode=None, data=None, run_force_file=False, scene.low=None,
  scene.high=None, scene.periodic=None, scene.radius=None, scene.force=None, scene.force_file=None,
  scene.velocity_mean=None, scene.velocity_std=None, scene.acceleration_mean=None, scene.acceleration_std=None,
  scene.spacing=None, scene.frame_time=None, features.history=6, features.noise=0.0003, features.isotropic=True,
  features.magnitudes=False, model.name='segnn', model.depth=10, model.width=64, model.mlp_layers=2,
  model.embedding=16, model.steer_by='mean', model.instance_norm=False, loss.acceleration=1.0, loss.velocity=0.0,
  loss.position=0.0, 'pushforward.after=(-1, 20000, 300000, 400000)', 'pushforward.unrolls=(0, 1,
    2, 3)', 'pushforward.weights=(18, 2, 1, 1)', rollout.frames=20, rollout.count=50, rollout.batch_size=None,
  'rollout.metrics=(''mse'',)', rollout.stride=10, rollout.save=(), float64=True, spare_capacity=0.05]
eqtrain plot: [--metrics, --output, needs runs, 0/runs, metrics=(), output=None]
eqtrain regress evaluate: [--weights, --plot, needs run_dir, 0/run_dir, 1/data=None, weights='best',
  weights takes best, weights takes last, weights takes raw, plot=None]
eqtrain regress predict: [--weights, --output, needs run_dir images, 0/run_dir, 1/images, weights='best',
  weights takes best, weights takes last, weights takes raw, output=None]
eqtrain regress train: [--config, --preset, --steps, --run-dir, --log-every, --eval-every, --checkpoint-every,
  --checkpoint-seconds, --keep-checkpoints, --stop-at, --eval-at-start, --no-eval-at-start, --best-metric,
  --best-mode, --patience, --use-ema, --no-use-ema, --max-nonfinite, --init-weights, --accept-changes,
  --no-accept-changes, --fuse, --profile, --debug, --no-debug, --quiet, --no-quiet, --batch-size,
  --seed, --workers, --accumulate, --precision, --precision-overrides, --ema, --skip-nonfinite, --no-skip-nonfinite,
  --freeze, --per-layer-norms, --no-per-layer-norms, --devices, --layout, --model-axis-size, --sharding-rules,
  --data, --valid-fraction, --image-size, --channels, --target-column, --target-range, --target-mean,
  --target-std, --head-width, --head-dropout, --optimizer.name, --optimizer.learning-rate, --optimizer.reference-batch-size,
  --optimizer.schedule, --optimizer.warmup, --optimizer.horizon, --optimizer.final-rate, --optimizer.decay-factor,
  --optimizer.weight-decay, --optimizer.no-decay, --optimizer.clip-norm, --optimizer.momentum, --optimizer.beta2,
  --optimizer.epsilon, --loss-scale.mode, --loss-scale.initial, --loss-scale.period, --loss-scale.minimum,
  --distributed.auto, --distributed.no-auto, --distributed.coordinator, --distributed.num-processes,
  --distributed.process-id, --distributed.local-devices, --wandb.project, --wandb.entity, --wandb.name,
  --wandb.folder, --wandb.mode, --read.image-column, --read.image-folder, --read.group-column, --read.pixel-range,
  --read.channels-first, --read.decimal, --read.skip-bad-rows, --read.no-skip-bad-rows, --read.replace-unreadable,
  --read.no-replace-unreadable, --model.name, --model.pretrained, --model.width, --model.depth, --model.heads,
  --model.patch-size, --model.dropout, --model.drop-path, --model.epsilon, --model.stem-stride, --model.symmetric-padding,
  --model.mean, --model.std, --model.crop, --model.interpolation, --augment.layers, --augment.magnitude,
  --augment.operations, steps=1500, run_dir=runs/regress, log_every=100, eval_every=250, checkpoint_every=None,
  checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False, best_metric='rmse',
  best_mode=None, best_mode takes min, best_mode takes max, patience=10, use_ema=True, max_nonfinite=10,
  init_weights=None, accept_changes=False, profile=None, debug=False, quiet=False, batch_size=64,
  seed=0, workers=None, optimizer.name='sgd', optimizer.name takes adamw, optimizer.name takes sgd,
  optimizer.learning_rate=0.02, optimizer.reference_batch_size=64, optimizer.schedule='cosine', optimizer.schedule
    takes constant, optimizer.schedule takes cosine, optimizer.schedule takes exponential, optimizer.warmup=100,
  optimizer.horizon=None, optimizer.final_rate=0.0, optimizer.decay_factor=0.1, optimizer.weight_decay=4e-05,
  'optimizer.no_decay=(''norms'',)', optimizer.no_decay takes norms, optimizer.no_decay takes biases,
  optimizer.clip_norm=1.0, optimizer.momentum=0.9, optimizer.beta2=0.999, optimizer.epsilon=1e-08,
  accumulate=1, precision='f32', 'precision_overrides={}', loss_scale.mode='auto', loss_scale.mode
    takes auto, loss_scale.mode takes none, loss_scale.mode takes static, loss_scale.mode takes dynamic,
  loss_scale.initial=32768.0, loss_scale.period=2000, loss_scale.minimum=1.0, ema=None, skip_nonfinite=True,
  freeze=(), per_layer_norms=False, devices=None, layout='data_parallel', layout takes data_parallel,
  layout takes fsdp, model_axis_size=1, 'sharding_rules={}', distributed.auto=False, distributed.coordinator=None,
  distributed.num_processes=None, distributed.process_id=None, distributed.local_devices=None, wandb.project=None,
  wandb.entity=None, wandb.name=None, wandb.folder=None, wandb.mode=None, wandb.mode takes online,
  wandb.mode takes offline, data=None, read.image_column=None, read.image_folder=None, read.group_column=None,
  read.pixel_range=None, read.channels_first=None, read.decimal=None, read.decimal takes ., 'read.decimal
    takes ,', read.skip_bad_rows=False, read.replace_unreadable=False, valid_fraction=0.1, image_size=None,
  channels=None, channels takes 1, channels takes 3, target_column=None, target_range=None, target_mean=None,
  target_std=None, model.pretrained=None, model.width=None, model.depth=None, model.heads=None, model.patch_size=None,
  model.dropout=None, model.drop_path=None, model.epsilon=None, model.stem_stride=None, model.stem_stride
    takes 1, model.stem_stride takes 2, model.stem_stride takes 4, model.symmetric_padding=None, model.mean=None,
  model.std=None, model.crop=None, model.interpolation=None, model.interpolation takes bicubic, model.interpolation
    takes bilinear, head_width=256, head_dropout=0.25, augment.layers=0, augment.magnitude=5.0, augment.operations=()]
eqtrain regress train --preset original: [steps='1000ep', run_dir=runs/regress, log_every=100, eval_every=500,
  checkpoint_every=None, checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False,
  best_metric='rmse', best_mode=None, patience=100, use_ema=True, max_nonfinite=10, init_weights=None,
  accept_changes=False, profile=None, debug=False, quiet=False, batch_size=188, seed=42, workers=None,
  optimizer.name='sgd', optimizer.learning_rate=0.027556000000000008, optimizer.reference_batch_size=256,
  optimizer.schedule='cosine', optimizer.warmup='5ep', optimizer.horizon=None, optimizer.final_rate=0.0,
  optimizer.decay_factor=0.1, optimizer.weight_decay=1.4515894904920887e-07, 'optimizer.no_decay=(''norms'',)',
  optimizer.clip_norm=1.0, optimizer.momentum=0.9, optimizer.beta2=0.999, optimizer.epsilon=1e-08,
  accumulate=1, precision='f32', 'precision_overrides={}', loss_scale.mode='auto', loss_scale.initial=32768.0,
  loss_scale.period=2000, loss_scale.minimum=1.0, ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False,
  devices=None, layout='data_parallel', model_axis_size=1, 'sharding_rules={}', distributed.auto=False,
  distributed.coordinator=None, distributed.num_processes=None, distributed.process_id=None, distributed.local_devices=None,
  wandb.project=None, wandb.entity=None, wandb.name=None, wandb.folder=None, wandb.mode=None, data=None,
  read.image_column='Image Index', read.image_folder=None, read.group_column='Patient ID', read.pixel_range=None,
  read.channels_first=None, read.decimal=None, read.skip_bad_rows=True, read.replace_unreadable=False,
  valid_fraction=0.1, 'image_size=(256, 256)', channels=3, target_column='Patient Age', 'target_range=(0.0,
    120.0)', target_mean=None, target_std=None, model.name='resnet34_v2', model.pretrained=None, model.width=None,
  model.depth=None, model.heads=None, model.patch_size=None, model.dropout=None, model.drop_path=None,
  model.epsilon=None, model.stem_stride=None, model.symmetric_padding=None, 'model.mean=(0.4961757871764706,)',
  'model.std=(0.1666228067843137,)', model.crop=None, model.interpolation=None, head_width=256, head_dropout=0.25,
  augment.layers=3, augment.magnitude=5.0, augment.operations=()]
eqtrain superres evaluate: [--scales, --protocol, --ensemble, --no-ensemble, --megabytes, --weights,
  --pictures, --output, needs run_dir, 0/run_dir, 1/data=None, 'scales=(2, 3, 4, 6, 12, 18, 24, 30)',
  protocol='luma', protocol takes luma, protocol takes div2k, ensemble=True, megabytes=None, weights='best',
  weights takes best, weights takes last, weights takes raw, pictures=None, output=None]
eqtrain superres import: [needs checkpoint run_dir, 0/checkpoint, 1/run_dir]
eqtrain superres train: [--config, --preset, --steps, --run-dir, --log-every, --eval-every, --checkpoint-every,
  --checkpoint-seconds, --keep-checkpoints, --stop-at, --eval-at-start, --no-eval-at-start, --best-metric,
  --best-mode, --patience, --use-ema, --no-use-ema, --max-nonfinite, --init-weights, --accept-changes,
  --no-accept-changes, --fuse, --profile, --debug, --no-debug, --quiet, --no-quiet, --batch-size,
  --seed, --workers, --accumulate, --precision, --precision-overrides, --ema, --skip-nonfinite, --no-skip-nonfinite,
  --freeze, --per-layer-norms, --no-per-layer-norms, --devices, --layout, --model-axis-size, --sharding-rules,
  --data, --valid-data, --valid-fraction, --valid-patches, --cache-megabytes, --loss, --tv-weight,
  --optimizer.name, --optimizer.learning-rate, --optimizer.reference-batch-size, --optimizer.schedule,
  --optimizer.warmup, --optimizer.horizon, --optimizer.final-rate, --optimizer.decay-factor, --optimizer.weight-decay,
  --optimizer.no-decay, --optimizer.clip-norm, --optimizer.momentum, --optimizer.beta2, --optimizer.epsilon,
  --loss-scale.mode, --loss-scale.initial, --loss-scale.period, --loss-scale.minimum, --distributed.auto,
  --distributed.no-auto, --distributed.coordinator, --distributed.num-processes, --distributed.process-id,
  --distributed.local-devices, --wandb.project, --wandb.entity, --wandb.name, --wandb.folder, --wandb.mode,
  --read.image-column, --read.image-folder, --read.group-column, --read.pixel-range, --read.channels-first,
  --read.decimal, --read.skip-bad-rows, --read.no-skip-bad-rows, --read.replace-unreadable, --read.no-replace-unreadable,
  --patch.size, --patch.scales, --patch.shrink-probability, --patch.max-shrink, --patch.samples, --model.backbone,
  --model.width, --model.depth, --model.dense-layers, --model.growth, --model.tail, --model.convnext-widths,
  --model.swin-width, --model.swin-depths, --model.swin-heads, --model.swin-window, --model.swin-mlp-ratio,
  --model.swin-outputs, --model.drop-path, --model.components, --model.max-frequency, --model.initial-amplitude,
  --model.add-mean, --model.no-add-mean, steps=3000, run_dir=runs/superres, log_every=100, eval_every=1000,
  checkpoint_every=None, checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False,
  best_metric='psnr', best_mode=None, best_mode takes min, best_mode takes max, patience=None, use_ema=True,
  max_nonfinite=10, init_weights=None, accept_changes=False, profile=None, debug=False, quiet=False,
  batch_size=8, seed=0, workers=None, optimizer.name='adamw', optimizer.name takes adamw, optimizer.name
    takes sgd, optimizer.learning_rate=0.002, optimizer.reference_batch_size=None, optimizer.schedule='cosine',
  optimizer.schedule takes constant, optimizer.schedule takes cosine, optimizer.schedule takes exponential,
  optimizer.warmup=50, optimizer.horizon=None, optimizer.final_rate=0.0, optimizer.decay_factor=0.1,
  optimizer.weight_decay=0.0, optimizer.no_decay=(), optimizer.no_decay takes norms, optimizer.no_decay
    takes biases, optimizer.clip_norm=10.0, optimizer.momentum=0.9, optimizer.beta2=0.999, optimizer.epsilon=1e-08,
  accumulate=1, precision='f32', 'precision_overrides={}', loss_scale.mode='auto', loss_scale.mode
    takes auto, loss_scale.mode takes none, loss_scale.mode takes static, loss_scale.mode takes dynamic,
  loss_scale.initial=32768.0, loss_scale.period=2000, loss_scale.minimum=1.0, ema=None, skip_nonfinite=True,
  freeze=(), per_layer_norms=False, devices=None, layout='data_parallel', layout takes data_parallel,
  layout takes fsdp, model_axis_size=1, 'sharding_rules={}', distributed.auto=False, distributed.coordinator=None,
  distributed.num_processes=None, distributed.process_id=None, distributed.local_devices=None, wandb.project=None,
  wandb.entity=None, wandb.name=None, wandb.folder=None, wandb.mode=None, wandb.mode takes online,
  wandb.mode takes offline, data=None, valid_data=None, read.image_column=None, read.image_folder=None,
  read.group_column=None, read.pixel_range=None, read.channels_first=None, read.decimal=None, read.decimal
    takes ., 'read.decimal takes ,', read.skip_bad_rows=False, read.replace_unreadable=False, valid_fraction=0.1,
  valid_patches=256, cache_megabytes=1024, patch.size=24, 'patch.scales=(1.2, 4.0)', patch.shrink_probability=0.5,
  patch.max_shrink=2.0, patch.samples=None, model.backbone='edsr', model.backbone takes edsr, model.backbone
    takes rdn, model.width=32, model.depth=4, model.dense_layers=8, model.growth=64, model.tail='air',
  model.tail takes air, model.tail takes plus, model.tail takes pro, 'model.convnext_widths=(64, 64,
    64, 64, 64, 64, 96, 96, 96, 96, 96, 96, 96, 128, 128, 128)', model.swin_width=180, 'model.swin_depths=(7,
    6)', model.swin_heads=6, model.swin_window=8, model.swin_mlp_ratio=2, model.swin_outputs=64, model.drop_path=0.1,
  model.components=None, model.max_frequency=2.0, model.initial_amplitude=0.01, model.add_mean=False,
  loss='mae', loss takes mae, loss takes mse, tv_weight=0.0001]
eqtrain superres train --preset original: [steps=5000000, run_dir=runs/superres, log_every=1000, eval_every=1000,
  checkpoint_every=100000, checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False,
  best_metric='psnr', best_mode=None, patience=None, use_ema=True, max_nonfinite=10, init_weights=None,
  accept_changes=False, profile=None, debug=False, quiet=False, batch_size=16, seed=42, workers=None,
  optimizer.name='adamw', optimizer.learning_rate=0.0001, optimizer.reference_batch_size=None, optimizer.schedule='cosine',
  optimizer.warmup=0, optimizer.horizon=None, optimizer.final_rate=0.0, optimizer.decay_factor=0.1,
  optimizer.weight_decay=0.0001, optimizer.no_decay=(), optimizer.clip_norm=10.0, optimizer.momentum=0.9,
  optimizer.beta2=0.999, optimizer.epsilon=1e-08, accumulate=1, precision='f32', 'precision_overrides={}',
  loss_scale.mode='auto', loss_scale.initial=32768.0, loss_scale.period=2000, loss_scale.minimum=1.0,
  ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False, devices=None, layout='data_parallel',
  model_axis_size=1, 'sharding_rules={}', distributed.auto=False, distributed.coordinator=None, distributed.num_processes=None,
  distributed.process_id=None, distributed.local_devices=None, wandb.project=None, wandb.entity=None,
  wandb.name=None, wandb.folder=None, wandb.mode=None, data=None, valid_data=None, read.image_column=None,
  read.image_folder=None, read.group_column=None, read.pixel_range=None, read.channels_first=None,
  read.decimal=None, read.skip_bad_rows=False, read.replace_unreadable=False, valid_fraction=0.1,
  valid_patches=256, cache_megabytes=1024, patch.size=48, 'patch.scales=(1.2, 4.0)', patch.shrink_probability=0.5,
  patch.max_shrink=2.0, patch.samples=None, model.backbone='edsr', model.width=64, model.depth=16,
  model.dense_layers=8, model.growth=64, model.tail='pro', 'model.convnext_widths=(64, 64, 64, 64,
    64, 64, 96, 96, 96, 96, 96, 96, 96, 128, 128, 128)', model.swin_width=180, 'model.swin_depths=(7,
    6)', model.swin_heads=6, model.swin_window=8, model.swin_mlp_ratio=2, model.swin_outputs=64, model.drop_path=0.1,
  model.components=None, model.max_frequency=16.0, model.initial_amplitude=1.0, model.add_mean=True,
  loss='mae', tv_weight=0.0001]
eqtrain superres upscale: [--scale, --size, --ensemble, --no-ensemble, --megabytes, --weights, --output,
  --overwrite, --no-overwrite, needs run_dir images, 0/run_dir, 1/images, scale=None, size=None, ensemble=True,
  megabytes=None, weights='best', weights takes best, weights takes last, weights takes raw, output=None,
  overwrite=False]
eqtrain vae generate: [--count, --seed, --weights, --output, needs run_dir, 0/run_dir, count=64, seed=0,
  weights='best', weights takes best, weights takes last, weights takes raw, output=None]
eqtrain vae interpolate: [--count, --frames, --seed, --weights, --output, needs run_dir, 0/run_dir,
  1/images=(), count=6, frames=10, seed=0, weights='best', weights takes best, weights takes last,
  weights takes raw, output=None]
eqtrain vae reconstruct: [--count, --seed, --weights, --output, needs run_dir, 0/run_dir, 1/images=(),
  count=32, seed=0, weights='best', weights takes best, weights takes last, weights takes raw, output=None]
eqtrain vae train: [--config, --preset, --steps, --run-dir, --log-every, --eval-every, --checkpoint-every,
  --checkpoint-seconds, --keep-checkpoints, --stop-at, --eval-at-start, --no-eval-at-start, --best-metric,
  --best-mode, --patience, --use-ema, --no-use-ema, --max-nonfinite, --init-weights, --accept-changes,
  --no-accept-changes, --fuse, --profile, --debug, --no-debug, --quiet, --no-quiet, --batch-size,
  --seed, --workers, --accumulate, --precision, --precision-overrides, --ema, --skip-nonfinite, --no-skip-nonfinite,
  --freeze, --per-layer-norms, --no-per-layer-norms, --devices, --layout, --model-axis-size, --sharding-rules,
  --data, --valid-fraction, --image-size, --channels, --alpha, --kl-warmup, --optimizer.name, --optimizer.learning-rate,
  --optimizer.reference-batch-size, --optimizer.schedule, --optimizer.warmup, --optimizer.horizon,
  --optimizer.final-rate, --optimizer.decay-factor, --optimizer.weight-decay, --optimizer.no-decay,
  --optimizer.clip-norm, --optimizer.momentum, --optimizer.beta2, --optimizer.epsilon, --loss-scale.mode,
  --loss-scale.initial, --loss-scale.period, --loss-scale.minimum, --distributed.auto, --distributed.no-auto,
  --distributed.coordinator, --distributed.num-processes, --distributed.process-id, --distributed.local-devices,
  --wandb.project, --wandb.entity, --wandb.name, --wandb.folder, --wandb.mode, --read.image-column,
  --read.image-folder, --read.group-column, --read.pixel-range, --read.channels-first, --read.decimal,
  --read.skip-bad-rows, --read.no-skip-bad-rows, --read.replace-unreadable, --read.no-replace-unreadable,
  --model.encoder-widths, --model.encoder-strides, --model.decoder-widths, --model.decoder-strides,
  --model.latent-channels, --model.dropout, run_dir=runs/vae, log_every=100, checkpoint_every=None,
  checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False, best_metric=None,
  best_mode=None, best_mode takes min, best_mode takes max, patience=None, use_ema=True, max_nonfinite=10,
  init_weights=None, accept_changes=False, profile=None, debug=False, quiet=False, batch_size=64,
  seed=0, workers=None, optimizer.name takes adamw, optimizer.name takes sgd, optimizer.reference_batch_size=None,
  optimizer.schedule takes constant, optimizer.schedule takes cosine, optimizer.schedule takes exponential,
  optimizer.horizon=None, optimizer.final_rate=3e-05, optimizer.decay_factor=0.1, optimizer.weight_decay=0.01,
  optimizer.no_decay=(), optimizer.no_decay takes norms, optimizer.no_decay takes biases, optimizer.clip_norm=None,
  optimizer.epsilon=1e-08, accumulate=1, precision='f32', 'precision_overrides={}', loss_scale.mode='auto',
  loss_scale.mode takes auto, loss_scale.mode takes none, loss_scale.mode takes static, loss_scale.mode
    takes dynamic, loss_scale.initial=32768.0, loss_scale.period=100, loss_scale.minimum=1.0, ema=None,
  skip_nonfinite=True, freeze=(), per_layer_norms=False, devices=None, layout='data_parallel', layout
    takes data_parallel, layout takes fsdp, model_axis_size=1, 'sharding_rules={}', distributed.auto=False,
  distributed.coordinator=None, distributed.num_processes=None, distributed.process_id=None, distributed.local_devices=None,
  wandb.project=None, wandb.entity=None, wandb.name=None, wandb.folder=None, wandb.mode=None, wandb.mode
    takes online, wandb.mode takes offline, data=None, read.image_column=None, read.image_folder=None,
  read.group_column=None, read.pixel_range=None, read.channels_first=None, read.decimal=None, read.decimal
    takes ., 'read.decimal takes ,', read.skip_bad_rows=False, read.replace_unreadable=False, valid_fraction=0.1,
  image_size=None, channels=None, channels takes 1, channels takes 3, 'model.encoder_widths=(32, 32,
    32)', 'model.encoder_strides=(2, 2, 2)', 'model.decoder_widths=(32, 32, 32)', 'model.decoder_strides=(2,
    2, 2)', model.latent_channels=8, model.dropout=0.0, alpha=0.95, kl_warmup=0]
eqtrain vae train --preset original: [steps=10000, run_dir=runs/vae, log_every=10, eval_every=400,
  checkpoint_every=1000, checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None, eval_at_start=False,
  best_metric=None, best_mode=None, patience=None, use_ema=True, max_nonfinite=10, init_weights=None,
  accept_changes=False, profile=None, debug=False, quiet=False, batch_size=512, seed=0, workers=None,
  optimizer.name='adamw', optimizer.learning_rate=0.0002, optimizer.reference_batch_size=None, optimizer.schedule='cosine',
  optimizer.warmup=100, optimizer.horizon=None, optimizer.final_rate=2e-05, optimizer.decay_factor=0.1,
  optimizer.weight_decay=0.01, optimizer.no_decay=(), optimizer.clip_norm=None, optimizer.momentum=0.9,
  optimizer.beta2=0.999, optimizer.epsilon=1e-08, accumulate=1, precision='f32', 'precision_overrides={}',
  loss_scale.mode='auto', loss_scale.initial=32768.0, loss_scale.period=100, loss_scale.minimum=1.0,
  ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False, devices=None, layout='data_parallel',
  model_axis_size=1, 'sharding_rules={}', distributed.auto=False, distributed.coordinator=None, distributed.num_processes=None,
  distributed.process_id=None, distributed.local_devices=None, wandb.project=None, wandb.entity=None,
  wandb.name=None, wandb.folder=None, wandb.mode=None, data=None, read.image_column=None, read.image_folder=None,
  read.group_column=None, read.pixel_range=None, read.channels_first=None, read.decimal=None, read.skip_bad_rows=False,
  read.replace_unreadable=False, valid_fraction=0.1, 'image_size=(16, 16)', channels=1, 'model.encoder_widths=(32,
    32, 32)', 'model.encoder_strides=(2, 2, 2)', 'model.decoder_widths=(32, 32, 32)', 'model.decoder_strides=(2,
    2, 2)', model.latent_channels=4, model.dropout=0.0, alpha=0.8, kl_warmup=0]
eqtrain.CapacityError: [has needs, is InputError, is EqtrainError, is ValueError, is Exception, needs
    needs, 0.needs]
eqtrain.Context: [has cast, has key, has step, has training]
eqtrain.Demand: [has capacity, has needed, has value, needs needed capacity, 0.needed, 1.capacity]
eqtrain.EqtrainError: [is Exception]
eqtrain.EqtrainWarning: [is UserWarning, is Warning, is Exception]
eqtrain.Event: [has batch, has epoch, has log, has log_image, has metrics, has state, has step, has
    stop, has stop_reason, has valid]
eqtrain.Event.log: [needs self, 0/self, 1/values=None, '**more']
eqtrain.Event.log_image: [needs self name image, 0.self, 1.name, 2.image]
eqtrain.Event.stop: [needs self, 0.self, 1.reason='']
eqtrain.FitConfig: [has accept_changes, has best_metric, has best_mode, has checkpoint_every, has
    checkpoint_seconds, has debug, has eval_at_start, has eval_every, has free_on_resume, has fuse,
  has init_weights, has keep_checkpoints, has log_every, has max_nonfinite, has of_run, has patience,
  has profile, has quiet, has run_dir, has steps, has stop_at, has use_ema, free_on_resume has accept_changes,
  free_on_resume has checkpoint_every, free_on_resume has checkpoint_seconds, free_on_resume has debug,
  free_on_resume has eval_at_start, free_on_resume has eval_every, free_on_resume has fuse, free_on_resume
    has keep_checkpoints, free_on_resume has log_every, free_on_resume has max_nonfinite, free_on_resume
    has patience, free_on_resume has profile, free_on_resume has quiet, free_on_resume has run_dir,
  free_on_resume has steps, free_on_resume has stop_at, needs steps, 0.steps, 1.run_dir=None, 2.log_every=100,
  3.eval_every=1000, 4.checkpoint_every=None, checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None,
  eval_at_start=False, best_metric=None, best_mode=None, best_mode takes min, best_mode takes max,
  patience=None, use_ema=True, max_nonfinite=10, init_weights=None, accept_changes=False, profile=None,
  debug=False, quiet=False]
eqtrain.FitConfig.of_run: [needs run_dir, 0.run_dir, as_given=False]
eqtrain.InputError: [is EqtrainError, is ValueError, is Exception]
eqtrain.Interrupted: [has state, is KeyboardInterrupt]
eqtrain.Layout: [has batch_axis, has bytes_per_device, has fsdp_min_size, has mesh, has rules, has
    shardings, has table, needs mesh, 0.mesh, 1.rules=None, 2.batch_axis='data', fsdp_min_size=None]
eqtrain.Layout.bytes_per_device: [needs self tree, 0.self, 1.tree]
eqtrain.Layout.shardings: [needs self tree, 0.self, 1.tree]
eqtrain.Layout.table: [needs self tree, 0.self, 1.tree]
eqtrain.Loader: [has __iter__, has batch, has batch_size, has indices, has num_examples, has seed,
  has shuffle, has source, has steps_per_epoch, has stream, has transform, has workers, needs source
    batch_size, 0.source, 1.batch_size, shuffle=True, seed=0, transform=None, workers=None]
eqtrain.Loader.batch: [needs self n, 0.self, 1.n]
eqtrain.Loader.indices: [needs self n, 0.self, 1.n]
eqtrain.Loader.stream: [needs self layout, 0.self, 1.layout, 2.start=0]
eqtrain.Logger: [has close, has log_image, has log_scalars, has open, only has close has log_image
    has log_scalars has open]
eqtrain.Logger.close: [needs self, 0.self]
eqtrain.Logger.log_image: [needs self step name image, 0.self, 1.step, 2.name, 3.image]
eqtrain.Logger.log_scalars: [needs self step split values, 0.self, 1.step, 2.split, 3.values]
eqtrain.Logger.open: [needs self resumed_step config, 0.self, 1.resumed_step, 2.config]
eqtrain.LossScale: [has initial, has minimum, has period, needs nothing, 0.initial=32768.0, 1.period=2000,
  2.minimum=1.0]
eqtrain.Mean: [has __add__, has __mul__, has __neg__, has __radd__, has __rmul__, has __rsub__, has
    __sub__, has __truediv__, has count, has finish, has total, has value, needs total count, 0.total,
  1.count, 2.finish=None]
eqtrain.NonFiniteError: [has report, is EqtrainError, is FloatingPointError, is ArithmeticError, is
    Exception]
eqtrain.OptimizerConfig: [has beta2, has build, has clip_norm, has decay_factor, has epsilon, has
    final_rate, has horizon, has learning_rate, has momentum, has name, has no_decay, has reference_batch_size,
  has schedule, has warmup, has weight_decay, needs nothing, name='adamw', name takes adamw, name
    takes sgd, learning_rate=0.001, reference_batch_size=None, schedule='constant', schedule takes
    constant, schedule takes cosine, schedule takes exponential, warmup=0, horizon=None, final_rate=0.0,
  decay_factor=0.1, weight_decay=0.0, no_decay=(), no_decay takes norms, no_decay takes biases, clip_norm=None,
  momentum=0.9, beta2=0.999, epsilon=1e-08]
eqtrain.OptimizerConfig.build: [needs self, 0.self, 1.steps=None, steps_per_epoch=None, batch_size=None]
eqtrain.PostMortem: [has bad_rows, has batch, has indices, has leaves, has stage, has state, has step]
eqtrain.Precision: [has compute, has norm, has output, has overrides, has param, has parse, needs
    nothing, 0.param=None, 1.compute='f32', 2.output=None, 3.norm=None, 4.overrides=<factory>]
eqtrain.Precision.parse: [needs policy, 0.policy]
eqtrain.Result: [has best_score, has best_state, has best_step, has run_dir, has state, has step,
  has stopped, has train, has valid]
eqtrain.Step: [has __call__, has donate, has gradients, has init, has init_from, has layout, has lower]
eqtrain.Step.__call__: [needs self state batch, 0.self, 1.state, 2.batch]
eqtrain.Step.gradients: [needs self state batch, 0.self, 1.state, 2.batch]
eqtrain.Step.init: [needs self model key, 0.self, 1.model, key, model_state=None]
eqtrain.Step.init_from: [needs self build key, 0.self, 1.build, key]
eqtrain.Step.lower: [needs self state batch, 0.self, 1.state, 2.batch]
eqtrain.StorageError: [is EqtrainError, is OSError, is Exception]
eqtrain.Sum: [has total, has value, needs total, 0.total]
eqtrain.TrainConfig: [has accept_changes, has accumulate, has announce, has batch_size, has best_metric,
  has best_mode, has checkpoint_every, has checkpoint_seconds, has debug, has devices, has distributed,
  has ema, has eval_at_start, has eval_every, has fit, has free_on_resume, has freeze, has fuse, has
    given, has inherit, has init_weights, has keep_checkpoints, has layout, has log_every, has loss_scale,
  has make_layout, has make_loader, has make_step, has max_nonfinite, has model_axis_size, has of_run,
  has optimizer, has own_validation, has patience, has per_layer_norms, has precision, has precision_overrides,
  has profile, has quiet, has run_dir, has seed, has settle, has sharding_rules, has skip_nonfinite,
  has steps, has stop_at, has use_ema, has wandb, has workers, free_on_resume has accept_changes,
  free_on_resume has accumulate, free_on_resume has checkpoint_every, free_on_resume has checkpoint_seconds,
  free_on_resume has debug, free_on_resume has devices, free_on_resume has distributed, free_on_resume
    has eval_at_start, free_on_resume has eval_every, free_on_resume has fuse, free_on_resume has
    keep_checkpoints, free_on_resume has layout, free_on_resume has log_every, free_on_resume has
    max_nonfinite, free_on_resume has model_axis_size, free_on_resume has patience, free_on_resume
    has per_layer_norms, free_on_resume has profile, free_on_resume has quiet, free_on_resume has
    run_dir, free_on_resume has sharding_rules, free_on_resume has steps, free_on_resume has stop_at,
  free_on_resume has wandb, free_on_resume has workers, needs steps, 0.steps, 1.run_dir=None, 2.log_every=100,
  3.eval_every=1000, 4.checkpoint_every=None, checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None,
  eval_at_start=False, best_metric=None, best_mode=None, best_mode takes min, best_mode takes max,
  patience=None, use_ema=True, max_nonfinite=10, init_weights=None, accept_changes=False, profile=None,
  debug=False, quiet=False, batch_size=128, seed=0, workers=None, optimizer=OptimizerConfig(), optimizer.name='adamw',
  optimizer.name takes adamw, optimizer.name takes sgd, optimizer.learning_rate=0.001, optimizer.reference_batch_size=None,
  optimizer.schedule='constant', optimizer.schedule takes constant, optimizer.schedule takes cosine,
  optimizer.schedule takes exponential, optimizer.warmup=0, optimizer.horizon=None, optimizer.final_rate=0.0,
  optimizer.decay_factor=0.1, optimizer.weight_decay=0.0, optimizer.no_decay=(), optimizer.no_decay
    takes norms, optimizer.no_decay takes biases, optimizer.clip_norm=None, optimizer.momentum=0.9,
  optimizer.beta2=0.999, optimizer.epsilon=1e-08, accumulate=1, precision='f32', precision_overrides=<factory>,
  loss_scale=LossScaleConfig(), loss_scale.mode='auto', loss_scale.mode takes auto, loss_scale.mode
    takes none, loss_scale.mode takes static, loss_scale.mode takes dynamic, loss_scale.initial=32768.0,
  loss_scale.period=2000, loss_scale.minimum=1.0, ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False,
  devices=None, layout='data_parallel', layout takes data_parallel, layout takes fsdp, model_axis_size=1,
  sharding_rules=<factory>, distributed=DistributedConfig(), distributed.auto=False, distributed.coordinator=None,
  distributed.num_processes=None, distributed.process_id=None, distributed.local_devices=None, wandb=WandbConfig(),
  wandb.project=None, wandb.entity=None, wandb.name=None, wandb.folder=None, wandb.mode=None, wandb.mode
    takes online, wandb.mode takes offline]
eqtrain.TrainConfig.announce: [needs self next_step, 0.self, 1.next_step]
eqtrain.TrainConfig.fit: [needs self step state loader, 0.self, 1.step, 2.state, 3.loader, pictures=None,
  callbacks=(), loggers=(), '**options']
eqtrain.TrainConfig.inherit: [needs self, 0.self, '*names']
eqtrain.TrainConfig.make_layout: [needs self, 0.self]
eqtrain.TrainConfig.make_loader: [needs self source, 0.self, 1.source, '**options']
eqtrain.TrainConfig.make_step: [needs self loss_fn loader, 0.self, 1.loss_fn, 2.loader, '**options']
eqtrain.TrainConfig.own_validation: [needs self train valid, 0.self, 1.train, 2.valid]
eqtrain.TrainConfig.settle: [needs self, 0.self, '**found']
eqtrain.TrainState: [has ema_model, has ema_state, has inference_model, has inference_state, has key,
  has loss_scale, has model, has model_state, has nonfinite, has nonfinite_streak, has opt_state,
  has skipped, has step]
eqtrain.TrainState.inference_model: [needs self, 0.self, ema=True]
eqtrain.TrainState.inference_state: [needs self, 0.self, ema=True]
eqtrain.WandbLogger: [has close, has log_image, has log_scalars, has open, needs project, 0.project,
  entity=None, name=None, folder='.', mode=None]
eqtrain.WandbLogger.close: [needs self, 0.self]
eqtrain.WandbLogger.log_image: [needs self step name image, 0.self, 1.step, 2.name, 3.image]
eqtrain.WandbLogger.log_scalars: [needs self step split values, 0.self, 1.step, 2.split, 3.values]
eqtrain.WandbLogger.open: [needs self resumed_step config, 0.self, 1.resumed_step, 2.config]
eqtrain.alternate: [needs nothing, '*steps', names=None]
eqtrain.data.ImageSource: [has __getitem__, has __len__, has channels, has classes, has columns, has
    example, has fingerprint, has groups, has image, has labels, has name, has replace_unreadable,
  has replaced, has resized, has sample, has select, has targets, has usual_size]
eqtrain.data.ImageSource.example: [needs self index, 0.self, 1.index]
eqtrain.data.ImageSource.image: [needs self index, 0.self, 1.index]
eqtrain.data.ImageSource.name: [needs self index, 0.self, 1.index]
eqtrain.data.ImageSource.resized: [needs self size, 0.self, 1.size]
eqtrain.data.ImageSource.sample: [needs self count, 0.self, 1.count]
eqtrain.data.ImageSource.select: [needs self indices, 0.self, 1.indices]
eqtrain.data.ImageSource.usual_size: [needs self, 0.self]
eqtrain.data.ImageSplits: [has test, has train, has valid, only train valid test, needs train, 0.train,
  1.valid=None, 2.test=None]
eqtrain.data.concatenate: [needs sources, 0.sources]
eqtrain.data.digits: [needs nothing]
eqtrain.data.find_images: [needs root, 0.root]
eqtrain.data.open_arrays: [needs path, 0.path, 1.names=None]
eqtrain.data.open_images: [needs data, 0.data, channels=None, replace_unreadable=False, image_column=None,
  label_column=None, target_column=None, group_column=None, images_only=False, image_folder=None,
  target_range=None, decimal=None, skip_bad_rows=False, pixel_range=None, channels_first=None]
eqtrain.data.read_arrays: [needs path, 0.path]
eqtrain.data.read_image: [needs path, 0.path, 1.channels=3, dtype=uint8, keep_alpha=False]
eqtrain.data.resize: [needs image size, 0.image, 1.size, 2.method='bilinear', method takes bilinear,
  method takes bicubic]
eqtrain.data.resize_and_crop: [needs image size, 0.image, 1.size]
eqtrain.data.split: [needs source fraction, 0.source, 1.fraction, seed=0, groups=None]
eqtrain.data.write_arrays: [needs path arrays, 0.path, 1.arrays, '**attributes']
eqtrain.data.write_csv: [needs path header rows, 0.path, 1.header, 2.rows]
eqtrain.data_parallel: [needs nothing, 0.devices=None]
eqtrain.evaluate: [needs step state loader, 0.step, 1.state, 2.loader, 3.fn=None, ema=True]
eqtrain.every: [needs n callback, 0.n, n takes validation, 1.callback]
eqtrain.export: [needs path fn batch, 0.path, 1.fn, 2.batch]
eqtrain.fit: [needs step state batches config, 0.step, 1.state, 2.batches, 3.config, valid=None, valid_fn=None,
  callbacks=(), loggers=(), metadata=None, retry=None]
eqtrain.for_inference: [needs model, 0.model, 1.model_state=None]
eqtrain.fsdp: [needs nothing, 0.devices=None, min_size=1024]
eqtrain.image_grid: [needs images, 0.images, 1.columns=None, min_height=32]
eqtrain.init_distributed: [needs nothing, 0.coordinator_address=None, 1.num_processes=None, 2.process_id=None,
  local_device_ids=None, coordinator_bind_address=None, cluster_detection_method=None, initialization_timeout=300]
eqtrain.kit.BackboneConfig: [has build, has crop, has depth, has drop_path, has dropout, has epsilon,
  has heads, has init, has interpolation, has mean, has name, has outline, has patch_size, has preprocessing,
  has pretrained, has settle, has std, has stem_stride, has symmetric_padding, has width, needs nothing,
  name='resnet8', pretrained=None, width=None, depth=None, heads=None, patch_size=None, dropout=None,
  drop_path=None, epsilon=None, stem_stride=None, stem_stride takes 1, stem_stride takes 2, stem_stride
    takes 4, symmetric_padding=None, mean=None, std=None, crop=None, interpolation=None, interpolation
    takes bicubic, interpolation takes bilinear]
eqtrain.kit.BackboneConfig.build: [needs self image_shape key, 0.self, 1.image_shape, key]
eqtrain.kit.BackboneConfig.init: [needs self step image_shape add_head freeze key, 0.self, 1.step,
  2.image_shape, 3.add_head, freeze, key]
eqtrain.kit.BackboneConfig.outline: [needs self image_shape add_head, 0.self, 1.image_shape, 2.add_head]
eqtrain.kit.BackboneConfig.preprocessing: [needs self image_shape, 0.self, 1.image_shape]
eqtrain.kit.BackboneConfig.settle: [needs self images size, 0.self, 1.images, 2.size]
eqtrain.kit.DistributedConfig: [has auto, has coordinator, has local_devices, has num_processes, has
    process_id, has start, needs nothing, auto=False, coordinator=None, num_processes=None, process_id=None,
  local_devices=None]
eqtrain.kit.DistributedConfig.start: [needs self, 0.self]
eqtrain.kit.ImageTrainConfig: [has accept_changes, has accumulate, has announce, has batch_size, has
    best_metric, has best_mode, has channels, has checkpoint_every, has checkpoint_seconds, has data,
  has debug, has devices, has distributed, has ema, has eval_at_start, has eval_every, has fit, has
    free_on_resume, has freeze, has fuse, has given, has image_shape, has image_size, has inherit,
  has init_weights, has keep_checkpoints, has layout, has log_every, has loss_scale, has make_layout,
  has make_loader, has make_step, has max_nonfinite, has model_axis_size, has of_run, has open_data,
  has open_test_data, has open_unlabelled, has optimizer, has own_validation, has patience, has per_layer_norms,
  has precision, has precision_overrides, has profile, has quiet, has read, has run_dir, has seed,
  has settle, has sharding_rules, has size, has skip_nonfinite, has steps, has stop_at, has use_ema,
  has valid_fraction, has wandb, has workers, free_on_resume has accept_changes, free_on_resume has
    accumulate, free_on_resume has checkpoint_every, free_on_resume has checkpoint_seconds, free_on_resume
    has data, free_on_resume has debug, free_on_resume has devices, free_on_resume has distributed,
  free_on_resume has eval_at_start, free_on_resume has eval_every, free_on_resume has fuse, free_on_resume
    has keep_checkpoints, free_on_resume has layout, free_on_resume has log_every, free_on_resume
    has max_nonfinite, free_on_resume has model_axis_size, free_on_resume has patience, free_on_resume
    has per_layer_norms, free_on_resume has profile, free_on_resume has quiet, free_on_resume has
    run_dir, free_on_resume has sharding_rules, free_on_resume has steps, free_on_resume has stop_at,
  free_on_resume has wandb, free_on_resume has workers, needs steps, 0.steps, 1.run_dir=None, 2.log_every=100,
  3.eval_every=1000, 4.checkpoint_every=None, checkpoint_seconds=300.0, keep_checkpoints=3, stop_at=None,
  eval_at_start=False, best_metric=None, best_mode=None, best_mode takes min, best_mode takes max,
  patience=None, use_ema=True, max_nonfinite=10, init_weights=None, accept_changes=False, profile=None,
  debug=False, quiet=False, batch_size=128, seed=0, workers=None, optimizer=OptimizerConfig(), optimizer.name='adamw',
  optimizer.name takes adamw, optimizer.name takes sgd, optimizer.learning_rate=0.001, optimizer.reference_batch_size=None,
  optimizer.schedule='constant', optimizer.schedule takes constant, optimizer.schedule takes cosine,
  optimizer.schedule takes exponential, optimizer.warmup=0, optimizer.horizon=None, optimizer.final_rate=0.0,
  optimizer.decay_factor=0.1, optimizer.weight_decay=0.0, optimizer.no_decay=(), optimizer.no_decay
    takes norms, optimizer.no_decay takes biases, optimizer.clip_norm=None, optimizer.momentum=0.9,
  optimizer.beta2=0.999, optimizer.epsilon=1e-08, accumulate=1, precision='f32', precision_overrides=<factory>,
  loss_scale=LossScaleConfig(), loss_scale.mode='auto', loss_scale.mode takes auto, loss_scale.mode
    takes none, loss_scale.mode takes static, loss_scale.mode takes dynamic, loss_scale.initial=32768.0,
  loss_scale.period=2000, loss_scale.minimum=1.0, ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False,
  devices=None, layout='data_parallel', layout takes data_parallel, layout takes fsdp, model_axis_size=1,
  sharding_rules=<factory>, distributed=DistributedConfig(), distributed.auto=False, distributed.coordinator=None,
  distributed.num_processes=None, distributed.process_id=None, distributed.local_devices=None, wandb=WandbConfig(),
  wandb.project=None, wandb.entity=None, wandb.name=None, wandb.folder=None, wandb.mode=None, wandb.mode
    takes online, wandb.mode takes offline, data=None, read=ReadConfig(), read.image_column=None,
  read.image_folder=None, read.group_column=None, read.pixel_range=None, read.channels_first=None,
  read.decimal=None, read.decimal takes ., 'read.decimal takes ,', read.skip_bad_rows=False, read.replace_unreadable=False,
  valid_fraction=0.1, image_size=None, channels=None, channels takes 1, channels takes 3]
eqtrain.kit.ImageTrainConfig.open_data: [needs self data, 0.self, 1.data, '**options']
eqtrain.kit.ImageTrainConfig.open_test_data: [needs self data, 0.self, 1.data, '**options']
eqtrain.kit.ImageTrainConfig.open_unlabelled: [needs self paths, 0.self, 1.paths]
eqtrain.kit.LossScaleConfig: [has initial, has minimum, has mode, has period, needs nothing, mode='auto',
  mode takes auto, mode takes none, mode takes static, mode takes dynamic, initial=32768.0, period=2000,
  minimum=1.0]
eqtrain.kit.ReadConfig: [has channels_first, has decimal, has free_on_resume, has group_column, has
    image_column, has image_folder, has open, has pixel_range, has replace_unreadable, has skip_bad_rows,
  free_on_resume has image_folder, free_on_resume has replace_unreadable, needs nothing, image_column=None,
  image_folder=None, group_column=None, pixel_range=None, channels_first=None, decimal=None, decimal
    takes ., 'decimal takes ,', skip_bad_rows=False, replace_unreadable=False]
eqtrain.kit.ReadConfig.open: [needs self data, 0.self, 1.data, '**options']
eqtrain.kit.WandbConfig: [has entity, has folder, has mode, has name, has project, needs nothing,
  project=None, entity=None, name=None, folder=None, mode=None, mode takes online, mode takes offline]
eqtrain.kit.Weights: [best, last, raw]
eqtrain.kit.exit_on_error: [needs nothing]
eqtrain.kit.import_extra: [needs module extra, 0.module, extra]
eqtrain.kit.output_path: [needs path inputs, 0.path, inputs]
eqtrain.kit.replacing: [needs path, 0.path]
eqtrain.kit.require_at_least: [needs minimum, 0.minimum, '**values']
eqtrain.load_config: [needs cls path, 0.cls, 1.path, as_given=False]
eqtrain.load_state: [needs run_dir like, 0.run_dir, 1.like, step='last', step takes last, step takes
    best]
eqtrain.load_weights: [needs path like, 0.path, 1.like, which='best', which takes best, which takes
    last, which takes raw]
eqtrain.make_step: [needs loss_fn optimizer, 0.loss_fn, 1.optimizer, trainable=is_inexact_array, layout=None,
  accumulate=1, precision='f32', loss_scale=None, ema=None, skip_nonfinite=True, donate=False, freeze=(),
  per_layer_norms=False]
eqtrain.parse_config: [needs cls, 0.cls, 1.args=None, default=None, presets=None, prog=None]
eqtrain.per_example: [needs fn, 0.fn]
eqtrain.predict: [needs step state loader fn, 0.step, 1.state, 2.loader, 3.fn, ema=True]
eqtrain.recipes.classify.config: [AugmentConfig, Config, PRESETS]
eqtrain.recipes.classify.model.load: [needs run_dir, 0.run_dir, 1.weights='best', weights takes best,
  weights takes last, weights takes raw]
eqtrain.recipes.classify.train.train: [needs config, 0.config, 1.data=None]
eqtrain.recipes.particles.config: [SceneConfig, FeatureConfig, ModelConfig, LossConfig, PushforwardConfig,
  RolloutConfig, Config, PRESETS]
eqtrain.recipes.particles.model.load: [needs run_dir, 0.run_dir, 1.weights='best', weights takes best,
  weights takes last, weights takes raw]
eqtrain.recipes.particles.train.train: [needs config, 0.config, 1.data=None]
eqtrain.recipes.regress.config: [AugmentConfig, Config, PRESETS]
eqtrain.recipes.regress.model.Regressor.__call__: [needs self image state, 0.self, 1.image, 2.state,
  key=None]
eqtrain.recipes.regress.model.load: [needs run_dir, 0.run_dir, 1.weights='best', weights takes best,
  weights takes last, weights takes raw]
eqtrain.recipes.regress.train.train: [needs config, 0.config, 1.data=None]
eqtrain.recipes.superres.config: [ModelConfig, PatchConfig, Config, PRESETS]
eqtrain.recipes.superres.model.Thera.magnify: [needs self source scale, 0.self, 1.source, 2.scale]
eqtrain.recipes.superres.model.load: [needs run_dir, 0.run_dir, 1.weights='best', weights takes best,
  weights takes last, weights takes raw]
eqtrain.recipes.superres.train.train: [needs config, 0.config, 1.data=None]
eqtrain.recipes.vae.config: [ModelConfig, Config, PRESETS]
eqtrain.recipes.vae.model.VAE.__call__: [needs self image key, 0.self, 1.image, key]
eqtrain.recipes.vae.model.VAE.decode: [needs self latent, 0.self, 1.latent, key=None]
eqtrain.recipes.vae.model.VAE.encode: [needs self image, 0.self, 1.image, key=None]
eqtrain.recipes.vae.model.VAE.generate: [needs self key, 0.self, 1.key]
eqtrain.recipes.vae.model.load: [needs run_dir, 0.run_dir, 1.weights='best', weights takes best, weights
    takes last, weights takes raw]
eqtrain.recipes.vae.train.train: [needs config, 0.config, 1.data=None]
eqtrain.replay: [needs step run_dir like, 0.step, 1.run_dir, 2.like]
eqtrain.save_image: [needs path image, 0.path, 1.image]
eqtrain.save_weights: [needs path tree, 0.path, 1.tree]
eqtrain.train: [needs step state batches, 0.step, 1.state, 2.batches, max_nonfinite=10, retry=None]
eqtrain.typechecked: [needs fn, 0.fn]
eqtrain.vision.Attention: [has __call__, has heads, has key, has mix_logits, has mix_weights, has
    output, has query, has scale, has value, needs width heads key, 0.width, 1.heads, use_bias=True,
  talking=False, scale=None, key]
eqtrain.vision.Attention.__call__: [needs self queries keys values, 0.self, 1.queries, 2.keys, 3.values,
  4.bias=None]
eqtrain.vision.Augmentation: [has __call__, has crop_area, has cutmix, has erase, has flip, has jitter,
  has mix_first, has mixup, has parse, has randaugment, needs nothing, crop_area=None, flip=False,
  jitter=0.0, randaugment=None, mixup=None, cutmix=False, mix_first=False, erase=0.0]
eqtrain.vision.Augmentation.__call__: [needs self image target key preprocessing, 0.self, 1.image,
  2.target, 3.key, 4.preprocessing, aspect=None]
eqtrain.vision.Augmentation.parse: [needs policy, 0.policy, '**options']
eqtrain.vision.Backbone: [has __call__, has features]
eqtrain.vision.Backbone.__call__: [needs self image state, 0.self, 1.image, 2.state, key=None]
eqtrain.vision.BatchNorm: [has __call__, has bias, has decay, has epsilon, has inference, has statistics,
  has weight, needs channels, 0.channels, gain=1.0, decay=0.9, epsilon=1e-05]
eqtrain.vision.BatchNorm.__call__: [needs self x state, 0.self, 1.x, 2.state, key=None]
eqtrain.vision.Branch: [has __call__, has drop_path, has dropout, has scale, needs width, 0.width,
  dropout=0.0, drop_path=0.0, layer_scale=None]
eqtrain.vision.Branch.__call__: [needs self x key, 0.self, 1.x, key]
eqtrain.vision.Classifier: [has __call__, has backbone, has head, needs backbone outputs key, 0.backbone,
  1.outputs, key]
eqtrain.vision.Classifier.__call__: [needs self image state, 0.self, 1.image, 2.state, key=None]
eqtrain.vision.Conv: [has __call__, has bias, has depthwise, has padding, has stride, has weight,
  needs inputs outputs size key, 0.inputs, 1.outputs, 2.size, stride=1, padding='same', padding takes
    same, depthwise=False, use_bias=True, gain=1.0, key]
eqtrain.vision.Conv.__call__: [needs self x, 0.self, 1.x]
eqtrain.vision.Dense: [has __call__, has bias, has weight, needs inputs outputs key, 0.inputs, 1.outputs,
  use_bias=True, gain=1.0, key]
eqtrain.vision.Dense.__call__: [needs self x, 0.self, 1.x]
eqtrain.vision.LayerNorm: [has __call__, has bias, has epsilon, has weight, needs channels, 0.channels,
  1.epsilon=1e-06]
eqtrain.vision.LayerNorm.__call__: [needs self x, 0.self, 1.x]
eqtrain.vision.MLP: [has __call__, has approximate, has narrow, has widen, needs width hidden key,
  0.width, 1.hidden, approximate=False, key]
eqtrain.vision.MLP.__call__: [needs self x, 0.self, 1.x]
eqtrain.vision.MODEL_NAMES: [resnet4, resnet4_v2, resnet6, resnet6_v2, resnet8, resnet8_v2, resnet10,
  resnet10_v2, resnet18, resnet18_v2, resnet34, resnet34_v2, resnet50, resnet50_v2, resnet101, resnet101_v2,
  resnet152, resnet152_v2, resnet200, resnet200_v2, vit_ti_patch16, vit_ti_patch32, vit_s_patch16,
  vit_s_patch32, vit_b_patch16, vit_b_patch32, vit_l_patch16, vit_l_patch32, mixer_s_patch16, mixer_s_patch32,
  mixer_b_patch16, mixer_b_patch32, mixer_l_patch16, mixer_l_patch32, cait_xxs_24, cait_xxs_36, cait_xs_24,
  cait_xs_36, cait_s_24, cait_s_36, cait_s_48, cait_m_24, cait_m_36, cait_m_48, ceit_t, ceit_s, ceit_b,
  cvt-13, cvt-21, cvt-w24, tnt_s_patch16, tnt_b_patch16, botnet_t3, botnet_t4, botnet_t5]
eqtrain.vision.Preprocessing: [has crop, has cut, has denormalize, has interpolation, has mean, has
    normalize, has size, has std, has transform, needs size, 0.size, '1.mean=(0.485, 0.456, 0.406)',
  '2.std=(0.229, 0.224, 0.225)', 3.crop='crop_resize', 4.interpolation='bicubic', interpolation takes
    bicubic, interpolation takes bilinear]
eqtrain.vision.Preprocessing.cut: [needs self image, 0.self, 1.image]
eqtrain.vision.Preprocessing.denormalize: [needs self x, 0.self, 1.x]
eqtrain.vision.Preprocessing.normalize: [needs self pixels, 0.self, 1.pixels]
eqtrain.vision.Preprocessing.transform: [needs self example rng, 0.self, 1.example, 2.rng]
eqtrain.vision.Pretrained: [has fill, has model, has name, has options, has preprocessing, needs source,
  0.source]
eqtrain.vision.Pretrained.fill: [needs self like, 0.self, 1.like]
eqtrain.vision.Pretrained.model: [needs self, 0.self, 1.size=None]
eqtrain.vision.RandAugment: [has __call__, has layers, has magnitude, has operations, has style, needs
    nothing, 0.layers=2, 1.magnitude=5, 2.style='imagenet', style takes imagenet, style takes xray,
  3.operations=()]
eqtrain.vision.RandAugment.__call__: [needs self image key, 0.self, 1.image, 2.key]
eqtrain.vision.TRUNCATED_STD: [0.87962566]
eqtrain.vision.color_jitter: [needs image key strength, 0.image, 1.key, 2.strength]
eqtrain.vision.create_backbone: [needs name image_shape key, 0.name, 1.image_shape, key, '**options']
eqtrain.vision.create_model: [needs name image_shape outputs key, 0.name, 1.image_shape, 2.outputs,
  key, '**options']
eqtrain.vision.create_model(botnet_t3): [heads=4]
eqtrain.vision.create_model(cait_xxs_24): [width=192, depth=24, heads=4, patch_size=16, dropout=0.0,
  drop_path=0.05]
eqtrain.vision.create_model(ceit_t): [width=192, heads=3, depth=12, patch_size=4, dropout=0.0, drop_path=0.0]
eqtrain.vision.create_model(cvt-13): [dropout=0.0, drop_path=0.0]
eqtrain.vision.create_model(mixer_s_patch16): [width=512, depth=8, patch_size=16, dropout=0.0, drop_path=0.0]
eqtrain.vision.create_model(resnet18): [version=1, version takes 1, version takes 2, stem_stride=4,
  stem_stride takes 1, stem_stride takes 2, stem_stride takes 4]
eqtrain.vision.create_model(tnt_s_patch16): [width=384, heads=6, depth=12, patch_size=16, dropout=0.0,
  drop_path=0.0]
eqtrain.vision.create_model(vit_s_patch16): [width=384, depth=12, heads=6, patch_size=16, dropout=0.0,
  drop_path=0.0, epsilon=1e-06]
eqtrain.vision.cutmix: [needs a b key, 0.a, 1.b, 2.key]
eqtrain.vision.freeze_statistics: [needs model patterns, 0.model, 1.patterns]
eqtrain.vision.mixup: [needs a b key, 0.a, 1.b, 2.key, 3.alpha=0.2]
eqtrain.vision.partner: [needs example, 0.example]
eqtrain.vision.random_crop: [needs image key size, 0.image, 1.key, 2.size, 'area=(0.08, 1.0)', aspect=None]
eqtrain.vision.random_erase: [needs x key, 0.x, 1.key, 2.probability=0.25]
eqtrain.vision.random_flip: [needs image key, 0.image, 1.key]
eqtrain.vision.split_key: [needs key count, 0.key, 1.count]
---
eqtrain: [report, models, check]
eqtrain check: [--output, --seconds, --width, --overwrite, --no-overwrite, needs nothing, output=eqtrain-check.json,
  seconds=10.0, width=None, overwrite=False]
eqtrain classify evaluate: [--flip, --no-flip, flip=False]
eqtrain classify predict: [--flip, --no-flip, flip=False]
eqtrain classify train: [--fold, --label-columns, --tag-columns, --tag-separator, --true-values, --multilabel,
  --no-multilabel, --balance, --no-balance, --model.norm-decay, --read.split-column, --optimizer.plateau-patience,
  --optimizer.layer-decay, --optimizer.nesterov, --optimizer.no-nesterov, --partial-weights, --no-partial-weights,
  --init-only, --unfreeze-at, --lora, --lora-rank, --lora-alpha, --fsdp-within, --plan, --rate-of,
  partial_weights=False, rate_of=None, optimizer.schedule takes plateau, optimizer.plateau_patience=10,
  optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(), fsdp_within=None, fsdp_within
    takes node, plan=None, read.split_column=None, fold=None, model.norm_decay=None, lora=(), lora_rank=8,
  lora_alpha=16.0, unfreeze_at=None, label_columns=(), tag_columns=(), tag_separator=None, true_values=(),
  multilabel=False, balance=False]
eqtrain classify train --preset finetune: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(), fsdp_within=None, plan=None, read.split_column=None,
  fold=None, model.norm_decay=None, lora=(), lora_rank=8, lora_alpha=16.0, unfreeze_at=None, label_columns=(),
  tag_columns=(), tag_separator=None, true_values=(), multilabel=False, balance=False]
eqtrain classify train --preset original: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(), fsdp_within=None, plan=None, read.split_column=None,
  fold=None, model.norm_decay=None, lora=(), lora_rank=8, lora_alpha=16.0, unfreeze_at=None, label_columns=(),
  tag_columns=(), tag_separator=None, true_values=(), multilabel=False, balance=False]
eqtrain inspect: [--split-column, --label-columns, --tag-columns, --target-columns, --tag-separator,
  --true-values, reading.split_column=None, reading.label_columns=(), reading.tag_columns=(), reading.target_columns=(),
  reading.tag_separator=None, reading.true_values=()]
eqtrain models: [needs nothing]
eqtrain pack: [--split-column, --label-columns, --tag-columns, --target-columns, --tag-separator,
  --true-values, reading.split_column=None, reading.label_columns=(), reading.tag_columns=(), reading.target_columns=(),
  reading.tag_separator=None, reading.true_values=()]
eqtrain particles import: [--data, needs checkpoint run_dir, 0/checkpoint, 1/run_dir, data=None]
eqtrain particles train: [--model.batch-norm, --model.no-batch-norm, --model.lmax-attributes, --model.lmax-hidden,
  --model.cutoff, --model.variant, --test.split, --test.count, --test.batch-size, --test.metrics,
  --test.stride, --test.beyond, --test.save, --optimizer.plateau-patience, --optimizer.layer-decay,
  --optimizer.nesterov, --optimizer.no-nesterov, --partial-weights, --no-partial-weights, --init-only,
  --fsdp-within, --plan, --rate-of, partial_weights=False, rate_of=None, optimizer.schedule takes
    plateau, optimizer.plateau_patience=10, optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(),
  fsdp_within=None, fsdp_within takes node, plan=None, model.batch_norm=False, model.lmax_attributes=1,
  model.lmax_hidden=1, model.cutoff=1.5, model.variant='eqtrain', model.variant takes eqtrain, model.variant
    takes lagrangebench, test.split=None, test.split takes valid, test.split takes test, test.count=None,
  test.batch_size=None, 'test.metrics=(''mse'', ''mae'', ''e_kin'')', test.metrics takes mse, test.metrics
    takes mae, test.metrics takes e_kin, test.metrics takes sinkhorn, test.stride=1, test.beyond=0,
  'test.save=(''h5'',)', test.save takes h5, test.save takes vtk, test.save takes pkl, test.save takes
    gif]
eqtrain particles train --preset egnn: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(), fsdp_within=None, plan=None, model.batch_norm=False,
  model.lmax_attributes=1, model.lmax_hidden=1, model.cutoff=1.5, model.variant='eqtrain', test.split=None,
  test.count=None, test.batch_size=None, 'test.metrics=(''mse'', ''mae'', ''e_kin'')', test.stride=1,
  test.beyond=0, 'test.save=(''h5'',)']
eqtrain particles train --preset original: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(), fsdp_within=None, plan=None, model.batch_norm=False,
  model.lmax_attributes=1, model.lmax_hidden=1, model.cutoff=1.5, model.variant='eqtrain', test.split=None,
  test.count=None, test.batch_size=None, 'test.metrics=(''mse'', ''mae'', ''e_kin'')', test.stride=1,
  test.beyond=0, 'test.save=(''h5'',)']
eqtrain particles train --preset painn: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(), fsdp_within=None, plan=None, model.batch_norm=False,
  model.lmax_attributes=1, model.lmax_hidden=1, model.cutoff=1.5, model.variant='eqtrain', test.split=None,
  test.count=None, test.batch_size=None, 'test.metrics=(''mse'', ''mae'', ''e_kin'')', test.stride=1,
  test.beyond=0, 'test.save=(''h5'',)']
eqtrain particles train --preset segnn: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(), fsdp_within=None, plan=None, model.batch_norm=False,
  model.lmax_attributes=1, model.lmax_hidden=1, model.cutoff=1.5, model.variant='eqtrain', test.split=None,
  test.count=None, test.batch_size=None, 'test.metrics=(''mse'', ''mae'', ''e_kin'')', test.stride=1,
  test.beyond=0, 'test.save=(''h5'',)']
eqtrain regress evaluate: [--flip, --no-flip, flip=False]
eqtrain regress predict: [--flip, --no-flip, flip=False]
eqtrain regress train: [--fold, --target-columns, --target-names, --model.norm-decay, --read.split-column,
  --optimizer.plateau-patience, --optimizer.layer-decay, --optimizer.nesterov, --optimizer.no-nesterov,
  --partial-weights, --no-partial-weights, --init-only, --unfreeze-at, --lora, --lora-rank, --lora-alpha,
  --fsdp-within, --plan, --rate-of, partial_weights=False, rate_of=None, optimizer.schedule takes
    plateau, optimizer.plateau_patience=10, optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(),
  fsdp_within=None, fsdp_within takes node, plan=None, read.split_column=None, fold=None, model.norm_decay=None,
  lora=(), lora_rank=8, lora_alpha=16.0, unfreeze_at=None, target_columns=(), target_names=None]
eqtrain regress train --preset original: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(), fsdp_within=None, plan=None, read.split_column=None,
  fold=None, model.norm_decay=None, lora=(), lora_rank=8, lora_alpha=16.0, unfreeze_at=None, target_columns=(),
  target_names=None]
eqtrain report: [--output, --review, --no-review, needs runs, 0/runs, output=None, review=True]
eqtrain superres train: [--model.initial-diffusivity, --read.split-column, --optimizer.plateau-patience,
  --optimizer.layer-decay, --optimizer.nesterov, --optimizer.no-nesterov, --partial-weights, --no-partial-weights,
  --init-only, --fsdp-within, --plan, --rate-of, partial_weights=False, rate_of=None, optimizer.schedule
    takes plateau, optimizer.plateau_patience=10, optimizer.layer_decay=1.0, optimizer.nesterov=True,
  init_only=(), fsdp_within=None, fsdp_within takes node, plan=None, read.split_column=None, model.initial_diffusivity=0.05964828855680973]
eqtrain superres train --preset original: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(), fsdp_within=None, plan=None, read.split_column=None,
  model.initial_diffusivity=0.05964828855680973]
eqtrain vae decode: [--weights, --output, --overwrite, --no-overwrite, needs run_dir latents, 0/run_dir,
  1/latents, weights='best', weights takes best, weights takes last, weights takes raw, output=None,
  overwrite=False]
eqtrain vae encode: [--weights, --output, --overwrite, --no-overwrite, needs run_dir, 0/run_dir, 1/images=(),
  weights='best', weights takes best, weights takes last, weights takes raw, output=None, overwrite=False]
eqtrain vae import: [needs checkpoint run_dir, 0/checkpoint, 1/run_dir]
eqtrain vae train: [--read.split-column, --optimizer.plateau-patience, --optimizer.layer-decay, --optimizer.nesterov,
  --optimizer.no-nesterov, --partial-weights, --no-partial-weights, --init-only, --fsdp-within, --plan,
  --rate-of, partial_weights=False, rate_of=None, optimizer.schedule takes plateau, optimizer.plateau_patience=10,
  optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(), fsdp_within=None, fsdp_within
    takes node, plan=None, read.split_column=None]
eqtrain vae train --preset original: [partial_weights=False, rate_of=None, optimizer.plateau_patience=10,
  optimizer.layer_decay=1.0, optimizer.nesterov=True, init_only=(), fsdp_within=None, plan=None, read.split_column=None]
eqtrain.Context: [has ema_model]
eqtrain.Event: [has replace]
eqtrain.Event.replace: [needs self state, 0.self, 1.state]
eqtrain.FitConfig: [has partial_weights, has rate_of, free_on_resume has partial_weights, free_on_resume
    has rate_of, partial_weights=False, rate_of=None]
eqtrain.Layout: [has fsdp_axis, has is_virtual, has platform, fsdp_axis=None]
eqtrain.Loader: [has collate, weights=None, collate=None]
eqtrain.OptimizerConfig: [has layer_decay, has nesterov, has plateau_patience, schedule takes plateau,
  plateau_patience=10, layer_decay=1.0, nesterov=True]
eqtrain.Phase: [has batches, has retry, has step, needs nothing, 0.step=None, 1.batches=None, retry=None]
eqtrain.Plan: [has capacity, has compiled, has fits, has flops, has memory, has seconds, has sent]
eqtrain.Precision: [has frozen, frozen=None]
eqtrain.ReduceOnPlateau: [has __call__, has factor, has load_state_dict, has metric, has min_rate,
  has mode, has patience, has state_dict, has threshold, needs nothing, 0.metric='loss', 1.factor=0.1,
  2.patience=10, mode=None, mode takes min, mode takes max, threshold=0.0, min_rate=0.0]
eqtrain.ReduceOnPlateau.__call__: [needs self event, 0.self, 1.event]
eqtrain.ReduceOnPlateau.load_state_dict: [needs self state, 0.self, 1.state]
eqtrain.ReduceOnPlateau.state_dict: [needs self, 0.self]
eqtrain.Step: [has adopt]
eqtrain.Step.adopt: [needs self state, 0.self, 1.state]
eqtrain.TrainConfig: [has fsdp_within, has init_config, has init_only, has partial_weights, has plan,
  has rate_of, has translate, free_on_resume has fsdp_within, free_on_resume has partial_weights,
  free_on_resume has plan, free_on_resume has rate_of, partial_weights=False, rate_of=None, optimizer.schedule
    takes plateau, optimizer.plateau_patience=10, optimizer.layer_decay=1.0, optimizer.nesterov=True,
  init_only=(), fsdp_within=None, fsdp_within takes node, plan=None]
eqtrain.TrainConfig.inherit: [but=()]
eqtrain.TrainConfig.translate: [needs values path, 0.values, 1.path]
eqtrain.alternate: [repeats=None]
eqtrain.data.ImageSource: [has tags, has target_names]
eqtrain.data.mix: [needs sources weights, 0.sources, 1.weights]
eqtrain.data.open_images: [split_column=None, label_columns=(), tag_columns=(), target_columns=(),
  tag_separator=None, true_values=()]
eqtrain.data.read_image: [pixel_range=None]
eqtrain.data.read_profile: [needs path, 0.path]
eqtrain.ensemble: [needs step size, 0.step, 1.size, hyperparams=None]
eqtrain.every: [predicts=None]
eqtrain.export: [metadata=None]
eqtrain.fit: [phases=None]
eqtrain.fsdp: [within=None, within takes node]
eqtrain.init_distributed: [heartbeat_timeout_seconds=20]
eqtrain.kit.BackboneConfig: [has norm_decay, norm_decay=None]
eqtrain.kit.BackboneTrainConfig: [has accept_changes, has accumulate, has announce, has batch_size,
  has best_metric, has best_mode, has channels, has checkpoint_every, has checkpoint_seconds, has
    data, has debug, has describe_weights, has devices, has distributed, has ema, has eval_at_start,
  has eval_every, has fit, has fold, has free_on_resume, has freeze, has fsdp_within, has fuse, has
    given, has image_shape, has image_size, has inherit, has init_config, has init_only, has init_weights,
  has introduce, has keep_checkpoints, has layout, has load_model, has log_every, has lora, has lora_alpha,
  has lora_rank, has loss_scale, has make_layout, has make_loader, has make_step, has max_nonfinite,
  has model, has model_axis_size, has of_run, has open_data, has open_test_data, has open_unlabelled,
  has optimizer, has own_validation, has partial_weights, has patience, has per_layer_norms, has plan,
  has precision, has precision_overrides, has profile, has quiet, has rate_of, has read, has read_truth,
  has run_dir, has seed, has settle, has settle_model, has sharding_rules, has size, has skip_nonfinite,
  has start, has steps, has stop_at, has translate, has unfreeze_at, has use_ema, has valid_fraction,
  has wandb, has warn_of_result, has workers, free_on_resume has accept_changes, free_on_resume has
    accumulate, free_on_resume has checkpoint_every, free_on_resume has checkpoint_seconds, free_on_resume
    has data, free_on_resume has debug, free_on_resume has devices, free_on_resume has distributed,
  free_on_resume has eval_at_start, free_on_resume has eval_every, free_on_resume has fsdp_within,
  free_on_resume has fuse, free_on_resume has keep_checkpoints, free_on_resume has layout, free_on_resume
    has log_every, free_on_resume has max_nonfinite, free_on_resume has model_axis_size, free_on_resume
    has partial_weights, free_on_resume has patience, free_on_resume has per_layer_norms, free_on_resume
    has plan, free_on_resume has profile, free_on_resume has quiet, free_on_resume has rate_of, free_on_resume
    has run_dir, free_on_resume has sharding_rules, free_on_resume has steps, free_on_resume has stop_at,
  free_on_resume has wandb, free_on_resume has workers, needs steps, 0.steps, 1.run_dir=None, 2.log_every=100,
  3.eval_every=1000, 4.checkpoint_every=None, checkpoint_seconds=300.0, keep_checkpoints=3, partial_weights=False,
  stop_at=None, eval_at_start=False, best_metric=None, best_mode=None, best_mode takes min, best_mode
    takes max, patience=None, use_ema=True, max_nonfinite=10, init_weights=None, accept_changes=False,
  rate_of=None, profile=None, debug=False, quiet=False, batch_size=128, seed=0, workers=None, optimizer=OptimizerConfig(),
  optimizer.name='adamw', optimizer.name takes adamw, optimizer.name takes sgd, optimizer.learning_rate=0.001,
  optimizer.reference_batch_size=None, optimizer.schedule='constant', optimizer.schedule takes constant,
  optimizer.schedule takes cosine, optimizer.schedule takes exponential, optimizer.schedule takes
    plateau, optimizer.warmup=0, optimizer.horizon=None, optimizer.final_rate=0.0, optimizer.decay_factor=0.1,
  optimizer.plateau_patience=10, optimizer.weight_decay=0.0, optimizer.no_decay=(), optimizer.no_decay
    takes norms, optimizer.no_decay takes biases, optimizer.layer_decay=1.0, optimizer.clip_norm=None,
  optimizer.momentum=0.9, optimizer.nesterov=True, optimizer.beta2=0.999, optimizer.epsilon=1e-08,
  accumulate=1, precision='f32', precision_overrides=<factory>, loss_scale=LossScaleConfig(), loss_scale.mode='auto',
  loss_scale.mode takes auto, loss_scale.mode takes none, loss_scale.mode takes static, loss_scale.mode
    takes dynamic, loss_scale.initial=32768.0, loss_scale.period=2000, loss_scale.minimum=1.0, ema=None,
  skip_nonfinite=True, freeze=(), init_only=(), per_layer_norms=False, devices=None, layout='data_parallel',
  layout takes data_parallel, layout takes fsdp, fsdp_within=None, fsdp_within takes node, model_axis_size=1,
  sharding_rules=<factory>, distributed=DistributedConfig(), distributed.auto=False, distributed.coordinator=None,
  distributed.num_processes=None, distributed.process_id=None, distributed.local_devices=None, wandb=WandbConfig(),
  wandb.project=None, wandb.entity=None, wandb.name=None, wandb.folder=None, wandb.mode=None, wandb.mode
    takes online, wandb.mode takes offline, plan=None, data=None, read=ReadConfig(), read.image_column=None,
  read.image_folder=None, read.group_column=None, read.split_column=None, read.pixel_range=None, read.channels_first=None,
  read.decimal=None, read.decimal takes ., 'read.decimal takes ,', read.skip_bad_rows=False, read.replace_unreadable=False,
  valid_fraction=0.1, image_size=None, channels=None, channels takes 1, channels takes 3, fold=None,
  model=BackboneConfig(), model.name='resnet8', model.pretrained=None, model.width=None, model.depth=None,
  model.heads=None, model.patch_size=None, model.dropout=None, model.drop_path=None, model.norm_decay=None,
  model.epsilon=None, model.stem_stride=None, model.stem_stride takes 1, model.stem_stride takes 2,
  model.stem_stride takes 4, model.symmetric_padding=None, model.mean=None, model.std=None, model.crop=None,
  model.interpolation=None, model.interpolation takes bicubic, model.interpolation takes bilinear,
  lora=(), lora_rank=8, lora_alpha=16.0, unfreeze_at=None]
eqtrain.kit.BackboneTrainConfig.describe_weights: [needs self, 0.self, 1.weights='best', weights takes
    best, weights takes last, weights takes raw]
eqtrain.kit.BackboneTrainConfig.inherit: [needs self, 0.self, '*names', but=()]
eqtrain.kit.BackboneTrainConfig.introduce: [needs self train valid, 0.self, 1.train, 2.valid]
eqtrain.kit.BackboneTrainConfig.load_model: [needs self add_head, 0.self, 1.add_head, 2.weights='best',
  weights takes best, weights takes last, weights takes raw]
eqtrain.kit.BackboneTrainConfig.open_data: [needs self data, 0.self, 1.data, '**options']
eqtrain.kit.BackboneTrainConfig.settle_model: [needs self images, 0.self, 1.images, '**outputs']
eqtrain.kit.BackboneTrainConfig.start: [needs self loss_fn loader add_head, 0.self, 1.loss_fn, 2.loader,
  3.add_head]
eqtrain.kit.BackboneTrainConfig.warn_of_result: [needs self message, 0.self, 1.message]
eqtrain.kit.ImageTrainConfig: [has fsdp_within, has init_config, has init_only, has partial_weights,
  has plan, has rate_of, has read_truth, has translate, free_on_resume has fsdp_within, free_on_resume
    has partial_weights, free_on_resume has plan, free_on_resume has rate_of, partial_weights=False,
  rate_of=None, optimizer.schedule takes plateau, optimizer.plateau_patience=10, optimizer.layer_decay=1.0,
  optimizer.nesterov=True, init_only=(), fsdp_within=None, fsdp_within takes node, plan=None, read.split_column=None]
eqtrain.kit.ImageTrainConfig.read_truth: [needs self paths images, 0.self, 1.paths, 2.images, '**options']
eqtrain.kit.ReadConfig: [has split_column, split_column=None]
eqtrain.kit.read_yaml: [needs path, 0.path]
eqtrain.kit.unpickle_arrays: [needs path, 0.path, '*entries']
eqtrain.kit.write_run: [needs config model make_step, 0.config, 1.model, 2.make_step]
eqtrain.load_weights: [rename=None, only=None, cast=None, quiet=False]
eqtrain.lora: [needs model patterns key, 0.model, 1.patterns, rank=8, alpha=16, key]
eqtrain.make_step: [lengths=()]
eqtrain.member: [needs state index, 0.state, 1.index]
eqtrain.merge_lora: [needs model, 0.model]
eqtrain.ops.attention: [needs q k v, 0.q, 1.k, 2.v, causal=False, mask=None]
eqtrain.ops.linear_cross_entropy: [needs hidden weight labels, 0.hidden, 1.weight, 2.labels]
eqtrain.ops.scan_layers: [needs layers x, 0.layers, 1.x, '*args', remat=True]
eqtrain.plan: [needs step build batch, 0.step, 1.build, 2.batch, config=None]
eqtrain.recipes.particles.config: [FinalTestConfig]
eqtrain.save_image: [dtype=uint8, profile=None]
eqtrain.virtual_devices: [needs kind count, 0.kind, 1.count]
eqtrain.vision.conv_transpose: [needs x weight stride, 0.x, 1.weight, 2.stride]
eqtrain.vision.map_pixels: [needs fn pixels width, 0.fn, 1.pixels, width]
---
eqtrain classify audit: [--data, --output, --pretrained, --image-size, --label-column, --label-columns,
  --tag-columns, --tag-separator, --true-values, --overwrite, --no-overwrite, --read.image-column,
  --read.image-folder, --read.group-column, --read.split-column, --read.pixel-range, --read.channels-first,
  --read.decimal, --read.skip-bad-rows, --read.no-skip-bad-rows, --read.replace-unreadable, --read.no-replace-unreadable,
  --read.validate-on-test, --read.no-validate-on-test, needs data, data, output=audit, pretrained='timm/resnet18.a1_in1k',
  image_size=None, label_column=None, label_columns=(), tag_columns=(), tag_separator=None, true_values=(),
  read=ReadConfig(), read.image_column=None, read.image_folder=None, read.group_column=None, read.split_column=None,
  read.pixel_range=None, read.channels_first=None, read.decimal=None, read.decimal takes ., 'read.decimal
    takes ,', read.skip_bad_rows=False, read.replace_unreadable=False, read.validate_on_test=False,
  overwrite=False]
eqtrain classify embed: [--weights, --output, --overwrite, --no-overwrite, --model.builder, needs
    run_dir images, 0/run_dir, 1/images, weights='best', weights takes best, weights takes last, weights
    takes raw, output=None, overwrite=False]
eqtrain classify evaluate: [--skip-unreadable, --no-skip-unreadable, --overwrite, --no-overwrite,
  --model.builder, skip_unreadable=False, overwrite=False]
eqtrain classify predict: [--overwrite, --no-overwrite, --model.builder, overwrite=False]
eqtrain classify train: [--model.builder, --model.layer-scale, --read.validate-on-test, --read.no-validate-on-test,
  --optimizer.decay-share, --optimizer.backbone-share, --find-rate, --no-find-rate, --exact, --no-exact,
  --skip-errors, --no-skip-errors, skip_errors=False, fuse=None, optimizer.name takes muon, optimizer.schedule
    takes wsd, optimizer.decay_share=0.2, optimizer.backbone_share=1.0, exact=True, find_rate=False,
  read.validate_on_test=False, model.builder=None, model.name='auto', model.layer_scale=None]
eqtrain classify train --preset finetune: [skip_errors=False, fuse=None, optimizer.learning_rate=0.01,
  optimizer.decay_share=0.2, optimizer.backbone_share=None, exact=True, find_rate=False, read.validate_on_test=False,
  model.builder=None, model.layer_scale=None]
eqtrain classify train --preset original: [skip_errors=False, fuse=None, optimizer.decay_share=0.2,
  optimizer.backbone_share=1.0, exact=True, find_rate=False, read.validate_on_test=False, model.builder=None,
  model.layer_scale=None]
eqtrain export: [--overwrite, --no-overwrite, --model.builder, overwrite=False]
eqtrain inspect: [--overwrite, --no-overwrite, overwrite=False, reading.decimal takes ., 'reading.decimal
    takes ,']
eqtrain pack: [reading.decimal takes ., 'reading.decimal takes ,']
eqtrain particles rollout: [--model.builder]
eqtrain particles simulate: [--model.builder]
eqtrain particles train: [--model.builder, --optimizer.decay-share, --optimizer.backbone-share, --find-rate,
  --no-find-rate, --exact, --no-exact, --skip-errors, --no-skip-errors, steps=2000, skip_errors=False,
  fuse=None, optimizer.name='muon', optimizer.name takes muon, optimizer.schedule='wsd', optimizer.schedule
    takes wsd, optimizer.warmup=30, optimizer.decay_share=1.0, optimizer.backbone_share=1.0, optimizer.momentum=0.85,
  optimizer.beta2=0.95, exact=True, find_rate=False, model.builder=None]
eqtrain particles train --preset egnn: [skip_errors=False, fuse=None, optimizer.decay_share=0.2, optimizer.backbone_share=1.0,
  exact=True, find_rate=False, model.builder=None]
eqtrain particles train --preset original: [skip_errors=False, fuse=None, optimizer.decay_share=0.2,
  optimizer.backbone_share=1.0, exact=True, find_rate=False, model.builder=None]
eqtrain particles train --preset painn: [skip_errors=False, fuse=None, optimizer.decay_share=0.2,
  optimizer.backbone_share=1.0, exact=True, find_rate=False, model.builder=None]
eqtrain particles train --preset segnn: [skip_errors=False, fuse=None, optimizer.decay_share=0.2,
  optimizer.backbone_share=1.0, exact=True, find_rate=False, model.builder=None]
eqtrain plot: [--overwrite, --no-overwrite, overwrite=False]
eqtrain regress audit: [--data, --output, --pretrained, --image-size, --target-column, --target-columns,
  --overwrite, --no-overwrite, --read.image-column, --read.image-folder, --read.group-column, --read.split-column,
  --read.pixel-range, --read.channels-first, --read.decimal, --read.skip-bad-rows, --read.no-skip-bad-rows,
  --read.replace-unreadable, --read.no-replace-unreadable, --read.validate-on-test, --read.no-validate-on-test,
  needs data, data, output=audit, pretrained='timm/resnet18.a1_in1k', image_size=None, target_column=None,
  target_columns=(), read=ReadConfig(), read.image_column=None, read.image_folder=None, read.group_column=None,
  read.split_column=None, read.pixel_range=None, read.channels_first=None, read.decimal=None, read.decimal
    takes ., 'read.decimal takes ,', read.skip_bad_rows=False, read.replace_unreadable=False, read.validate_on_test=False,
  overwrite=False]
eqtrain regress embed: [--weights, --output, --overwrite, --no-overwrite, --model.builder, needs run_dir
    images, 0/run_dir, 1/images, weights='best', weights takes best, weights takes last, weights takes
    raw, output=None, overwrite=False]
eqtrain regress evaluate: [--skip-unreadable, --no-skip-unreadable, --overwrite, --no-overwrite, --model.builder,
  skip_unreadable=False, overwrite=False]
eqtrain regress predict: [--overwrite, --no-overwrite, --model.builder, overwrite=False]
eqtrain regress train: [--model.builder, --model.layer-scale, --read.validate-on-test, --read.no-validate-on-test,
  --optimizer.decay-share, --optimizer.backbone-share, --find-rate, --no-find-rate, --exact, --no-exact,
  --skip-errors, --no-skip-errors, skip_errors=False, fuse=None, optimizer.name takes muon, optimizer.schedule
    takes wsd, optimizer.decay_share=0.2, optimizer.backbone_share=1.0, exact=True, find_rate=False,
  read.validate_on_test=False, model.builder=None, model.name='auto', model.layer_scale=None]
eqtrain regress train --preset finetune: [steps='10ep', run_dir=runs/regress, log_every=100, eval_every='1ep',
  checkpoint_every=None, checkpoint_seconds=300.0, keep_checkpoints=3, partial_weights=False, stop_at=None,
  eval_at_start=False, best_metric='rmse', best_mode=None, patience=10, use_ema=True, max_nonfinite=10,
  skip_errors=False, init_weights=None, init_only=(), accept_changes=False, fuse=None, rate_of=None,
  profile=None, debug=False, quiet=False, batch_size=32, seed=0, workers=None, optimizer.name='adamw',
  optimizer.learning_rate=0.01, optimizer.reference_batch_size=64, optimizer.schedule='cosine', optimizer.warmup='1ep',
  optimizer.horizon=None, optimizer.final_rate=1e-05, optimizer.decay_share=0.2, optimizer.decay_factor=0.1,
  optimizer.plateau_patience=10, optimizer.weight_decay=0.05, 'optimizer.no_decay=(''norms'', ''biases'')',
  optimizer.layer_decay=1.0, optimizer.backbone_share=None, optimizer.clip_norm=None, optimizer.momentum=0.9,
  optimizer.nesterov=True, optimizer.beta2=0.999, optimizer.epsilon=1e-08, accumulate=1, exact=True,
  precision='f32', 'precision_overrides={}', loss_scale.mode='auto', loss_scale.initial=32768.0, loss_scale.period=2000,
  loss_scale.minimum=1.0, ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False, devices=None,
  layout='data_parallel', fsdp_within=None, model_axis_size=1, 'sharding_rules={}', distributed.auto=False,
  distributed.coordinator=None, distributed.num_processes=None, distributed.process_id=None, distributed.local_devices=None,
  wandb.project=None, wandb.entity=None, wandb.name=None, wandb.folder=None, wandb.mode=None, plan=None,
  find_rate=False, data=None, read.image_column=None, read.image_folder=None, read.group_column=None,
  read.split_column=None, read.pixel_range=None, read.channels_first=None, read.decimal=None, read.skip_bad_rows=False,
  read.replace_unreadable=False, read.validate_on_test=False, valid_fraction=0.1, image_size=None,
  channels=3, model.builder=None, model.name='resnet8', model.pretrained='timm/resnet18.a1_in1k',
  model.width=None, model.depth=None, model.heads=None, model.patch_size=None, model.dropout=None,
  model.drop_path=None, model.norm_decay=None, model.epsilon=None, model.layer_scale=None, model.stem_stride=None,
  model.symmetric_padding=None, model.mean=None, model.std=None, model.crop=None, model.interpolation=None,
  lora=(), lora_rank=8, lora_alpha=16.0, fold=None, unfreeze_at=None, target_column=None, target_columns=(),
  target_names=None, target_range=None, target_mean=None, target_std=None, head_width=256, head_dropout=0.25,
  augment.layers=0, augment.magnitude=5.0, augment.operations=()]
eqtrain regress train --preset original: [skip_errors=False, fuse=None, optimizer.decay_share=0.2,
  optimizer.backbone_share=1.0, exact=True, find_rate=False, read.validate_on_test=False, model.builder=None,
  model.layer_scale=None]
eqtrain report: [--overwrite, --no-overwrite, --model.builder, overwrite=False]
eqtrain superres evaluate: [--overwrite, --no-overwrite, --model.builder, overwrite=False]
eqtrain superres train: [--model.builder, --read.validate-on-test, --read.no-validate-on-test, --optimizer.decay-share,
  --optimizer.backbone-share, --find-rate, --no-find-rate, --exact, --no-exact, --skip-errors, --no-skip-errors,
  skip_errors=False, fuse=None, optimizer.name takes muon, optimizer.schedule takes wsd, optimizer.decay_share=0.2,
  optimizer.backbone_share=1.0, exact=True, find_rate=False, read.validate_on_test=False, model.builder=None]
eqtrain superres train --preset original: [skip_errors=False, fuse=None, optimizer.decay_share=0.2,
  optimizer.backbone_share=1.0, exact=True, find_rate=False, read.validate_on_test=False, model.builder=None]
eqtrain superres upscale: [--model.builder]
eqtrain vae decode: [--model.builder]
eqtrain vae encode: [--model.builder]
eqtrain vae generate: [--overwrite, --no-overwrite, --model.builder, overwrite=False]
eqtrain vae interpolate: [--overwrite, --no-overwrite, --model.builder, overwrite=False]
eqtrain vae reconstruct: [--overwrite, --no-overwrite, --model.builder, overwrite=False]
eqtrain vae train: [--model.builder, --read.validate-on-test, --read.no-validate-on-test, --optimizer.decay-share,
  --optimizer.backbone-share, --find-rate, --no-find-rate, --exact, --no-exact, --skip-errors, --no-skip-errors,
  steps=500, eval_every=250, skip_errors=False, fuse=None, optimizer.name='muon', optimizer.name takes
    muon, optimizer.learning_rate=0.008, optimizer.schedule='wsd', optimizer.schedule takes wsd, optimizer.warmup=30,
  optimizer.decay_share=0.8, optimizer.backbone_share=1.0, optimizer.momentum=0.85, optimizer.beta2=0.95,
  exact=True, find_rate=False, read.validate_on_test=False, model.builder=None]
eqtrain vae train --preset original: [skip_errors=False, fuse=None, optimizer.decay_share=0.2, optimizer.backbone_share=1.0,
  exact=True, find_rate=False, read.validate_on_test=False, model.builder=None]
eqtrain.FitConfig: [has init_only, has launch_only, has skip_errors, free_on_resume has skip_errors,
  skip_errors=False, init_only=(), fuse=None]
eqtrain.Layout: [explicit=False]
eqtrain.Loader.stream: [place=None]
eqtrain.OptimizerConfig: [has backbone_share, has decay_share, name takes muon, schedule takes wsd,
  decay_share=0.2, backbone_share=1.0]
eqtrain.Phase: [has restart_schedule, restart_schedule=None]
eqtrain.PostMortem: [has error]
eqtrain.Result: [has history, has test]
eqtrain.Step.adopt: [restart_schedule=None]
eqtrain.StepError: [has report, is EqtrainError, is RuntimeError, is Exception, needs report, 0.report]
eqtrain.TrainConfig: [has exact, has find_rate, has launch_only, has skip_errors, has warn_of_result,
  has with_model, free_on_resume has exact, free_on_resume has find_rate, free_on_resume has skip_errors,
  skip_errors=False, fuse=None, optimizer.name takes muon, optimizer.schedule takes wsd, optimizer.decay_share=0.2,
  optimizer.backbone_share=1.0, exact=True, find_rate=False]
eqtrain.TrainConfig.make_layout: [explicit=False]
eqtrain.TrainConfig.of_run: [needs run_dir, 0.run_dir, as_given=False]
eqtrain.TrainConfig.warn_of_result: [needs self message, 0.self, 1.message]
eqtrain.TrainConfig.with_model: [needs self build, 0.self, 1.build]
eqtrain.TrainState: [has members]
eqtrain.custom_step: [needs update, 0.update, layout=None, donate=False, skip_nonfinite=True, shared=(),
  lengths=()]
eqtrain.data.open_images: [validate_on_test=False]
eqtrain.data.split: [find_copies=True]
eqtrain.fit: [test=None]
eqtrain.kit.BackboneConfig: [has build_own, has builder, has free_on_resume, has layer_scale, free_on_resume
    has builder, builder=None, layer_scale=None]
eqtrain.kit.BackboneConfig.build_own: [needs self key, 0.self, '*arguments', key]
eqtrain.kit.BackboneTrainConfig: [has apply, has audit, has embed, has exact, has find_rate, has for_inference,
  has launch_only, has open_splits, has skip_errors, has with_features, has with_model, free_on_resume
    has exact, free_on_resume has find_rate, free_on_resume has skip_errors, skip_errors=False, fuse=None,
  optimizer.name takes muon, optimizer.schedule takes wsd, optimizer.decay_share=0.2, optimizer.backbone_share=1.0,
  exact=True, find_rate=False, read.validate_on_test=False, model.builder=None, model.layer_scale=None]
eqtrain.kit.BackboneTrainConfig.announce: [needs self next_step, 0.self, 1.next_step]
eqtrain.kit.BackboneTrainConfig.apply: [needs self step state images fn, 0.self, 1.step, 2.state,
  3.images, 4.fn]
eqtrain.kit.BackboneTrainConfig.audit: [needs self output, 0.self, 1.output, overwrite=False, '**options']
eqtrain.kit.BackboneTrainConfig.embed: [needs self step state, 0.self, 1.step, 2.state, '*sources']
eqtrain.kit.BackboneTrainConfig.fit: [needs self step state loader, 0.self, 1.step, 2.state, 3.loader,
  pictures=None, callbacks=(), loggers=(), '**options']
eqtrain.kit.BackboneTrainConfig.for_inference: [needs self add_head, 0.self, 1.add_head, 2.weights='best',
  weights takes best, weights takes last, weights takes raw]
eqtrain.kit.BackboneTrainConfig.make_layout: [needs self, 0.self, explicit=False]
eqtrain.kit.BackboneTrainConfig.make_loader: [needs self source, 0.self, 1.source, '**options']
eqtrain.kit.BackboneTrainConfig.make_step: [needs self loss_fn loader, 0.self, 1.loss_fn, 2.loader,
  '**options']
eqtrain.kit.BackboneTrainConfig.of_run: [needs run_dir, 0.run_dir, as_given=False]
eqtrain.kit.BackboneTrainConfig.open_splits: [needs self data, 0.self, 1.data, '**options']
eqtrain.kit.BackboneTrainConfig.open_test_data: [needs self data, 0.self, 1.data, '**options']
eqtrain.kit.BackboneTrainConfig.open_unlabelled: [needs self paths, 0.self, 1.paths]
eqtrain.kit.BackboneTrainConfig.own_validation: [needs self train valid, 0.self, 1.train, 2.valid]
eqtrain.kit.BackboneTrainConfig.read_truth: [needs self paths images, 0.self, 1.paths, 2.images, '**options']
eqtrain.kit.BackboneTrainConfig.settle: [needs self, 0.self, '**found']
eqtrain.kit.BackboneTrainConfig.translate: [needs values path, 0.values, 1.path]
eqtrain.kit.BackboneTrainConfig.with_features: [needs self step state train valid, 0.self, 1.step,
  2.state, 3.train, 4.valid]
eqtrain.kit.BackboneTrainConfig.with_model: [needs self build, 0.self, 1.build]
eqtrain.kit.ImageTrainConfig: [has exact, has find_rate, has launch_only, has open_splits, has skip_errors,
  has warn_of_result, has with_model, free_on_resume has exact, free_on_resume has find_rate, free_on_resume
    has skip_errors, skip_errors=False, fuse=None, optimizer.name takes muon, optimizer.schedule takes
    wsd, optimizer.decay_share=0.2, optimizer.backbone_share=1.0, exact=True, find_rate=False, read.validate_on_test=False]
eqtrain.kit.ImageTrainConfig.announce: [needs self next_step, 0.self, 1.next_step]
eqtrain.kit.ImageTrainConfig.fit: [needs self step state loader, 0.self, 1.step, 2.state, 3.loader,
  pictures=None, callbacks=(), loggers=(), '**options']
eqtrain.kit.ImageTrainConfig.inherit: [needs self, 0.self, '*names', but=()]
eqtrain.kit.ImageTrainConfig.make_layout: [needs self, 0.self, explicit=False]
eqtrain.kit.ImageTrainConfig.make_loader: [needs self source, 0.self, 1.source, '**options']
eqtrain.kit.ImageTrainConfig.make_step: [needs self loss_fn loader, 0.self, 1.loss_fn, 2.loader, '**options']
eqtrain.kit.ImageTrainConfig.of_run: [needs run_dir, 0.run_dir, as_given=False]
eqtrain.kit.ImageTrainConfig.open_splits: [needs self data, 0.self, 1.data, '**options']
eqtrain.kit.ImageTrainConfig.own_validation: [needs self train valid, 0.self, 1.train, 2.valid]
eqtrain.kit.ImageTrainConfig.settle: [needs self, 0.self, '**found']
eqtrain.kit.ImageTrainConfig.translate: [needs values path, 0.values, 1.path]
eqtrain.kit.ImageTrainConfig.warn_of_result: [needs self message, 0.self, 1.message]
eqtrain.kit.ImageTrainConfig.with_model: [needs self build, 0.self, 1.build]
eqtrain.kit.ModelOptions: [has build_own, has builder, has free_on_resume, free_on_resume has builder,
  needs nothing, builder=None]
eqtrain.kit.ModelOptions.build_own: [needs self key, 0.self, '*arguments', key]
eqtrain.kit.Output: [has path, needs path, 0.path, inputs=(), overwrite=False]
eqtrain.kit.ReadConfig: [has validate_on_test, validate_on_test=False]
eqtrain.kit.SplitTrainConfig: [has accept_changes, has accumulate, has announce, has batch_size, has
    best_metric, has best_mode, has checkpoint_every, has checkpoint_seconds, has data, has debug,
  has devices, has distributed, has ema, has eval_at_start, has eval_every, has exact, has find_rate,
  has fit, has free_on_resume, has freeze, has fsdp_within, has fuse, has given, has inherit, has
    init_config, has init_only, has init_weights, has keep_checkpoints, has launch_only, has layout,
  has log_every, has loss_scale, has make_layout, has make_loader, has make_step, has max_nonfinite,
  has model_axis_size, has of_run, has open_data, has open_splits, has optimizer, has own_validation,
  has partial_weights, has patience, has per_layer_norms, has plan, has precision, has precision_overrides,
  has profile, has quiet, has rate_of, has read, has run_dir, has seed, has settle, has sharding_rules,
  has skip_errors, has skip_nonfinite, has steps, has stop_at, has translate, has use_ema, has valid_fraction,
  has wandb, has warn_of_result, has with_model, has workers, free_on_resume has accept_changes, free_on_resume
    has accumulate, free_on_resume has checkpoint_every, free_on_resume has checkpoint_seconds, free_on_resume
    has data, free_on_resume has debug, free_on_resume has devices, free_on_resume has distributed,
  free_on_resume has eval_at_start, free_on_resume has eval_every, free_on_resume has exact, free_on_resume
    has find_rate, free_on_resume has fsdp_within, free_on_resume has fuse, free_on_resume has keep_checkpoints,
  free_on_resume has layout, free_on_resume has log_every, free_on_resume has max_nonfinite, free_on_resume
    has model_axis_size, free_on_resume has partial_weights, free_on_resume has patience, free_on_resume
    has per_layer_norms, free_on_resume has plan, free_on_resume has profile, free_on_resume has quiet,
  free_on_resume has rate_of, free_on_resume has run_dir, free_on_resume has sharding_rules, free_on_resume
    has skip_errors, free_on_resume has steps, free_on_resume has stop_at, free_on_resume has wandb,
  free_on_resume has workers, needs steps, 0.steps, 1.run_dir=None, 2.log_every=100, 3.eval_every=1000,
  4.checkpoint_every=None, checkpoint_seconds=300.0, keep_checkpoints=3, partial_weights=False, stop_at=None,
  eval_at_start=False, best_metric=None, best_mode=None, best_mode takes min, best_mode takes max,
  patience=None, use_ema=True, max_nonfinite=10, skip_errors=False, init_weights=None, init_only=(),
  accept_changes=False, fuse=None, rate_of=None, profile=None, debug=False, quiet=False, batch_size=128,
  seed=0, workers=None, optimizer=OptimizerConfig(), optimizer.name='adamw', optimizer.name takes
    adamw, optimizer.name takes muon, optimizer.name takes sgd, optimizer.learning_rate=0.001, optimizer.reference_batch_size=None,
  optimizer.schedule='constant', optimizer.schedule takes constant, optimizer.schedule takes cosine,
  optimizer.schedule takes exponential, optimizer.schedule takes plateau, optimizer.schedule takes
    wsd, optimizer.warmup=0, optimizer.horizon=None, optimizer.final_rate=0.0, optimizer.decay_share=0.2,
  optimizer.decay_factor=0.1, optimizer.plateau_patience=10, optimizer.weight_decay=0.0, optimizer.no_decay=(),
  optimizer.no_decay takes norms, optimizer.no_decay takes biases, optimizer.layer_decay=1.0, optimizer.backbone_share=1.0,
  optimizer.clip_norm=None, optimizer.momentum=0.9, optimizer.nesterov=True, optimizer.beta2=0.999,
  optimizer.epsilon=1e-08, accumulate=1, exact=True, precision='f32', precision_overrides=<factory>,
  loss_scale=LossScaleConfig(), loss_scale.mode='auto', loss_scale.mode takes auto, loss_scale.mode
    takes none, loss_scale.mode takes static, loss_scale.mode takes dynamic, loss_scale.initial=32768.0,
  loss_scale.period=2000, loss_scale.minimum=1.0, ema=None, skip_nonfinite=True, freeze=(), per_layer_norms=False,
  devices=None, layout='data_parallel', layout takes data_parallel, layout takes fsdp, fsdp_within=None,
  fsdp_within takes node, model_axis_size=1, sharding_rules=<factory>, distributed=DistributedConfig(),
  distributed.auto=False, distributed.coordinator=None, distributed.num_processes=None, distributed.process_id=None,
  distributed.local_devices=None, wandb=WandbConfig(), wandb.project=None, wandb.entity=None, wandb.name=None,
  wandb.folder=None, wandb.mode=None, wandb.mode takes online, wandb.mode takes offline, plan=None,
  find_rate=False, data=None, read=ReadConfig(), read.image_column=None, read.image_folder=None, read.group_column=None,
  read.split_column=None, read.pixel_range=None, read.channels_first=None, read.decimal=None, read.decimal
    takes ., 'read.decimal takes ,', read.skip_bad_rows=False, read.replace_unreadable=False, read.validate_on_test=False,
  valid_fraction=0.1]
eqtrain.kit.SplitTrainConfig.announce: [needs self next_step, 0.self, 1.next_step]
eqtrain.kit.SplitTrainConfig.fit: [needs self step state loader, 0.self, 1.step, 2.state, 3.loader,
  pictures=None, callbacks=(), loggers=(), '**options']
eqtrain.kit.SplitTrainConfig.inherit: [needs self, 0.self, '*names', but=()]
eqtrain.kit.SplitTrainConfig.make_layout: [needs self, 0.self, explicit=False]
eqtrain.kit.SplitTrainConfig.make_loader: [needs self source, 0.self, 1.source, '**options']
eqtrain.kit.SplitTrainConfig.make_step: [needs self loss_fn loader, 0.self, 1.loss_fn, 2.loader, '**options']
eqtrain.kit.SplitTrainConfig.of_run: [needs run_dir, 0.run_dir, as_given=False]
eqtrain.kit.SplitTrainConfig.open_data: [needs self data, 0.self, 1.data, '**options']
eqtrain.kit.SplitTrainConfig.open_splits: [needs self data, 0.self, 1.data, valid=None, '**options']
eqtrain.kit.SplitTrainConfig.own_validation: [needs self train valid, 0.self, 1.train, 2.valid]
eqtrain.kit.SplitTrainConfig.settle: [needs self, 0.self, '**found']
eqtrain.kit.SplitTrainConfig.translate: [needs values path, 0.values, 1.path]
eqtrain.kit.SplitTrainConfig.warn_of_result: [needs self message, 0.self, 1.message]
eqtrain.kit.SplitTrainConfig.with_model: [needs self build, 0.self, 1.build]
eqtrain.kit.fill_weights: [needs like arrays, 0.like, 1.arrays, rename=None, origin='the given arrays',
  advice='Build it with the settings that they were trained with.']
eqtrain.kit.unpickle_adam: [needs path convert, 0.path, 1.convert]
eqtrain.kit.write_run: [adam=None]
eqtrain.make_step: [exact=True, shared=()]
eqtrain.per_example: [then=None]
eqtrain.recipes.classify.model.load: [model=None]
eqtrain.recipes.classify.train.train: [model=None]
eqtrain.recipes.particles.model.load: [model=None]
eqtrain.recipes.particles.train.train: [model=None]
eqtrain.recipes.regress.model.load: [model=None]
eqtrain.recipes.regress.train.train: [model=None]
eqtrain.recipes.superres.model.Thera.magnify: [3.encoding=None]
eqtrain.recipes.superres.model.load: [model=None]
eqtrain.recipes.superres.train.train: [model=None]
eqtrain.recipes.vae.model.load: [model=None]
eqtrain.recipes.vae.train.train: [model=None]
eqtrain.save_state: [needs path state, 0.path, 1.state]
eqtrain.train: [skip_errors=False]
eqtrain.vision.Augmentation: [has autoaugment, autoaugment=False]
eqtrain.vision.MODEL_NAMES: [convnet, convnext_atto, convnext_femto, convnext_pico, convnext_nano,
  convnext_tiny, convnext_small, convnext_base, convnext_large, convnext_xlarge]
eqtrain.vision.Pretrained: [has classes]
eqtrain.vision.Wrapped: [has __call__, has network, has output_shape, has with_state, needs network,
  0.network]
eqtrain.vision.Wrapped.__call__: [needs self x, 0.self, 1.x, key=None]
eqtrain.vision.Wrapped.output_shape: [needs self input_shape, 0.self, 1.input_shape]
eqtrain.vision.Wrapped.with_state: [needs self x state key, 0.self, 1.x, 2.state, key]
eqtrain.vision.create_model(vit_s_patch16): [layer_scale=None]
---
eqtrain.kit.BackboneTrainConfig: [has image_loader, has of_published, has step_of]
eqtrain.kit.BackboneTrainConfig.image_loader: [needs self images, 0.self, 1.images, '**options']
eqtrain.kit.BackboneTrainConfig.of_published: [needs source, 0.source]
eqtrain.kit.BackboneTrainConfig.step_of: [needs self, 0.self, 1.weights='best', weights takes best,
  weights takes last, weights takes raw]
---
eqtrain classify audit: [--model.builder]
eqtrain regress audit: [--model.builder]
eqtrain.kit.BackboneTrainConfig.audit: [of_targets=False]
eqtrain.vision.Pretrained: [has multilabel]
