eqtrain.FitConfig: [has init_only, has launch_only, init_only=()]
eqtrain.TrainConfig: [has launch_only]
eqtrain.TrainState: [has members]
eqtrain.kit.BackboneTrainConfig: [has launch_only]
eqtrain.kit.ImageTrainConfig: [has launch_only]
eqtrain.kit.fill_weights: [needs like arrays, 0.like, 1.arrays, rename=None, origin='the given arrays',
  advice='Build it with the settings that they were trained with.']
