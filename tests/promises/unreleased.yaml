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
