eqtrain classify audit: [--model.builder]
eqtrain regress audit: [--model.builder]
eqtrain.kit.BackboneTrainConfig.audit: [of_targets=False]
eqtrain.vision.Pretrained: [has multilabel]
