"""What `classify` and `regress` start from when they fine-tune. Importing this loads no JAX."""

import eqtrain as et

USUAL_BACKBONE = "timm/resnet18.a1_in1k"
OPTIMIZER = et.OptimizerConfig(
    learning_rate=1e-2,
    reference_batch_size=64,
    backbone_share=None,
    schedule="cosine",
    warmup="1ep",
    final_rate=1e-5,
    weight_decay=0.05,
    no_decay=("norms", "biases"),
)
