eqtrain.FitConfig: [has init_only, init_only=()]
eqtrain.kit.fill_weights: [needs like arrays, 0.like, 1.arrays, rename=None, origin='the given arrays',
  advice='Build it with the settings that they were trained with.']
