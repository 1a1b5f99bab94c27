eqtrain classify evaluate: [--overwrite, --no-overwrite, overwrite=False]
eqtrain classify predict: [--overwrite, --no-overwrite, overwrite=False]
eqtrain classify train: [--read.validate-on-test, --read.no-validate-on-test, --exact, --no-exact,
  --skip-errors, --no-skip-errors, skip_errors=False, exact=True, read.validate_on_test=False]
eqtrain classify train --preset finetune: [skip_errors=False, exact=True, read.validate_on_test=False]
eqtrain classify train --preset original: [skip_errors=False, exact=True, read.validate_on_test=False]
eqtrain export: [--overwrite, --no-overwrite, overwrite=False]
eqtrain inspect: [--overwrite, --no-overwrite, overwrite=False, reading.decimal takes ., 'reading.decimal
    takes ,']
eqtrain pack: [reading.decimal takes ., 'reading.decimal takes ,']
eqtrain particles train: [--exact, --no-exact, --skip-errors, --no-skip-errors, skip_errors=False,
  exact=True]
eqtrain particles train --preset egnn: [skip_errors=False, exact=True]
eqtrain particles train --preset original: [skip_errors=False, exact=True]
eqtrain particles train --preset painn: [skip_errors=False, exact=True]
eqtrain particles train --preset segnn: [skip_errors=False, exact=True]
eqtrain plot: [--overwrite, --no-overwrite, overwrite=False]
eqtrain regress evaluate: [--overwrite, --no-overwrite, overwrite=False]
eqtrain regress predict: [--overwrite, --no-overwrite, overwrite=False]
eqtrain regress train: [--read.validate-on-test, --read.no-validate-on-test, --exact, --no-exact,
  --skip-errors, --no-skip-errors, skip_errors=False, exact=True, read.validate_on_test=False]
eqtrain regress train --preset original: [skip_errors=False, exact=True, read.validate_on_test=False]
eqtrain report: [--overwrite, --no-overwrite, overwrite=False]
eqtrain superres evaluate: [--overwrite, --no-overwrite, overwrite=False]
eqtrain superres train: [--read.validate-on-test, --read.no-validate-on-test, --exact, --no-exact,
  --skip-errors, --no-skip-errors, skip_errors=False, exact=True, read.validate_on_test=False]
eqtrain superres train --preset original: [skip_errors=False, exact=True, read.validate_on_test=False]
eqtrain vae generate: [--overwrite, --no-overwrite, overwrite=False]
eqtrain vae interpolate: [--overwrite, --no-overwrite, overwrite=False]
eqtrain vae reconstruct: [--overwrite, --no-overwrite, overwrite=False]
eqtrain vae train: [--read.validate-on-test, --read.no-validate-on-test, --exact, --no-exact, --skip-errors,
  --no-skip-errors, skip_errors=False, exact=True, read.validate_on_test=False]
eqtrain vae train --preset original: [skip_errors=False, exact=True, read.validate_on_test=False]
eqtrain.FitConfig: [has init_only, has launch_only, has skip_errors, free_on_resume has skip_errors,
  skip_errors=False, init_only=()]
eqtrain.Layout: [explicit=False]
eqtrain.Loader.stream: [place=None]
eqtrain.Phase: [has restart_schedule, restart_schedule=None]
eqtrain.PostMortem: [has error]
eqtrain.Result: [has history, has test]
eqtrain.Step.adopt: [restart_schedule=None]
eqtrain.StepError: [has report, is EqtrainError, is RuntimeError, is Exception, needs report, 0.report]
eqtrain.TrainConfig: [has exact, has launch_only, has skip_errors, free_on_resume has exact, free_on_resume
    has skip_errors, skip_errors=False, exact=True]
eqtrain.TrainConfig.make_layout: [explicit=False]
eqtrain.TrainConfig.of_run: [needs run_dir, 0.run_dir, as_given=False]
eqtrain.TrainState: [has latecomers, has members]
eqtrain.custom_step: [needs update, 0.update, layout=None, donate=False, skip_nonfinite=True, shared=(),
  lengths=()]
eqtrain.data.open_images: [validate_on_test=False]
eqtrain.data.split: [find_copies=True]
eqtrain.fit: [test=None]
eqtrain.kit.BackboneTrainConfig: [has exact, has launch_only, has open_splits, has skip_errors, free_on_resume
    has exact, free_on_resume has skip_errors, skip_errors=False, exact=True, read.validate_on_test=False]
eqtrain.kit.BackboneTrainConfig.announce: [needs self next_step, 0.self, 1.next_step]
eqtrain.kit.BackboneTrainConfig.fit: [needs self step state loader, 0.self, 1.step, 2.state, 3.loader,
  pictures=None, callbacks=(), loggers=(), '**options']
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
eqtrain.kit.ImageTrainConfig: [has exact, has launch_only, has open_splits, has skip_errors, free_on_resume
    has exact, free_on_resume has skip_errors, skip_errors=False, exact=True, read.validate_on_test=False]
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
eqtrain.kit.Output: [has path, needs path, 0.path, inputs=(), overwrite=False]
eqtrain.kit.ReadConfig: [has validate_on_test, validate_on_test=False]
eqtrain.kit.SplitTrainConfig: [has accept_changes, has accumulate, has announce, has batch_size, has
    best_metric, has best_mode, has checkpoint_every, has checkpoint_seconds, has data, has debug,
  has devices, has distributed, has ema, has eval_at_start, has eval_every, has exact, has fit, has
    free_on_resume, has freeze, has fsdp_within, has fuse, has given, has inherit, has init_config,
  has init_only, has init_weights, has keep_checkpoints, has launch_only, has layout, has log_every,
  has loss_scale, has make_layout, has make_loader, has make_step, has max_nonfinite, has model_axis_size,
  has of_run, has open_data, has open_splits, has optimizer, has own_validation, has partial_weights,
  has patience, has per_layer_norms, has plan, has precision, has precision_overrides, has profile,
  has quiet, has rate_of, has read, has run_dir, has seed, has settle, has sharding_rules, has skip_errors,
  has skip_nonfinite, has steps, has stop_at, has translate, has use_ema, has valid_fraction, has
    wandb, has workers, free_on_resume has accept_changes, free_on_resume has accumulate, free_on_resume
    has checkpoint_every, free_on_resume has checkpoint_seconds, free_on_resume has data, free_on_resume
    has debug, free_on_resume has devices, free_on_resume has distributed, free_on_resume has eval_at_start,
  free_on_resume has eval_every, free_on_resume has exact, free_on_resume has fsdp_within, free_on_resume
    has fuse, free_on_resume has keep_checkpoints, free_on_resume has layout, free_on_resume has log_every,
  free_on_resume has max_nonfinite, free_on_resume has model_axis_size, free_on_resume has partial_weights,
  free_on_resume has patience, free_on_resume has per_layer_norms, free_on_resume has plan, free_on_resume
    has profile, free_on_resume has quiet, free_on_resume has rate_of, free_on_resume has run_dir,
  free_on_resume has sharding_rules, free_on_resume has skip_errors, free_on_resume has steps, free_on_resume
    has stop_at, free_on_resume has wandb, free_on_resume has workers, needs steps, 0.steps, 1.run_dir=None,
  2.log_every=100, 3.eval_every=1000, 4.checkpoint_every=None, checkpoint_seconds=300.0, keep_checkpoints=3,
  partial_weights=False, stop_at=None, eval_at_start=False, best_metric=None, best_mode=None, best_mode
    takes min, best_mode takes max, patience=None, use_ema=True, max_nonfinite=10, skip_errors=False,
  init_weights=None, init_only=(), accept_changes=False, fuse=1, rate_of=None, profile=None, debug=False,
  quiet=False, batch_size=128, seed=0, workers=None, optimizer=OptimizerConfig(), optimizer.name='adamw',
  optimizer.name takes adamw, optimizer.name takes sgd, optimizer.learning_rate=0.001, optimizer.reference_batch_size=None,
  optimizer.schedule='constant', optimizer.schedule takes constant, optimizer.schedule takes cosine,
  optimizer.schedule takes exponential, optimizer.schedule takes plateau, optimizer.warmup=0, optimizer.horizon=None,
  optimizer.final_rate=0.0, optimizer.decay_factor=0.1, optimizer.plateau_patience=10, optimizer.weight_decay=0.0,
  optimizer.no_decay=(), optimizer.no_decay takes norms, optimizer.no_decay takes biases, optimizer.layer_decay=1.0,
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
  data=None, read=ReadConfig(), read.image_column=None, read.image_folder=None, read.group_column=None,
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
eqtrain.kit.fill_weights: [needs like arrays, 0.like, 1.arrays, rename=None, origin='the given arrays',
  advice='Build it with the settings that they were trained with.']
eqtrain.make_step: [exact=True, shared=()]
eqtrain.per_example: [then=None]
eqtrain.save_state: [needs path state, 0.path, 1.state]
eqtrain.train: [skip_errors=False]
