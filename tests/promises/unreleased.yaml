eqtrain classify train: [--exact, --no-exact, --skip-errors, --no-skip-errors, skip_errors=False,
  exact=True]
eqtrain classify train --preset finetune: [skip_errors=False, exact=True]
eqtrain classify train --preset original: [skip_errors=False, exact=True]
eqtrain particles train: [--exact, --no-exact, --skip-errors, --no-skip-errors, skip_errors=False,
  exact=True]
eqtrain particles train --preset egnn: [skip_errors=False, exact=True]
eqtrain particles train --preset original: [skip_errors=False, exact=True]
eqtrain particles train --preset painn: [skip_errors=False, exact=True]
eqtrain particles train --preset segnn: [skip_errors=False, exact=True]
eqtrain regress train: [--exact, --no-exact, --skip-errors, --no-skip-errors, skip_errors=False, exact=True]
eqtrain regress train --preset original: [skip_errors=False, exact=True]
eqtrain superres train: [--exact, --no-exact, --skip-errors, --no-skip-errors, skip_errors=False,
  exact=True]
eqtrain superres train --preset original: [skip_errors=False, exact=True]
eqtrain vae train: [--exact, --no-exact, --skip-errors, --no-skip-errors, skip_errors=False, exact=True]
eqtrain vae train --preset original: [skip_errors=False, exact=True]
eqtrain.FitConfig: [has init_only, has launch_only, has skip_errors, free_on_resume has skip_errors,
  skip_errors=False, init_only=()]
eqtrain.Layout: [explicit=False]
eqtrain.Loader.stream: [place=None]
eqtrain.Phase: [has restart_schedule, restart_schedule=None]
eqtrain.PostMortem: [has error]
eqtrain.Result: [has history]
eqtrain.Step.adopt: [restart_schedule=None]
eqtrain.StepError: [has report, is EqtrainError, is RuntimeError, is Exception, needs report, 0.report]
eqtrain.TrainConfig: [has exact, has launch_only, has skip_errors, free_on_resume has exact, free_on_resume
    has skip_errors, skip_errors=False, exact=True]
eqtrain.TrainConfig.make_layout: [explicit=False]
eqtrain.TrainState: [has latecomers, has members]
eqtrain.custom_step: [needs update, 0.update, layout=None, donate=False, skip_nonfinite=True, shared=(),
  lengths=()]
eqtrain.kit.BackboneTrainConfig: [has exact, has launch_only, has skip_errors, free_on_resume has
    exact, free_on_resume has skip_errors, skip_errors=False, exact=True]
eqtrain.kit.ImageTrainConfig: [has exact, has launch_only, has skip_errors, free_on_resume has exact,
  free_on_resume has skip_errors, skip_errors=False, exact=True]
eqtrain.kit.fill_weights: [needs like arrays, 0.like, 1.arrays, rename=None, origin='the given arrays',
  advice='Build it with the settings that they were trained with.']
eqtrain.make_step: [exact=True, shared=()]
eqtrain.per_example: [then=None]
eqtrain.save_state: [needs path state, 0.path, 1.state]
eqtrain.train: [skip_errors=False]
