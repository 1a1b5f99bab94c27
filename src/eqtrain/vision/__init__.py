"""Image models, their layers and pretrained weights, and augmentation on the device."""

from eqtrain.vision.augment.mixing import cutmix, mixup, partner
from eqtrain.vision.augment.pipeline import Augmentation
from eqtrain.vision.augment.randaugment import RandAugment
from eqtrain.vision.augment.regions import color_jitter, random_crop, random_erase, random_flip
from eqtrain.vision.catalogue import MODEL_NAMES, create_backbone, create_model
from eqtrain.vision.layers import TRUNCATED_STD, BatchNorm, Conv, Dense, LayerNorm, split_key
from eqtrain.vision.model import Backbone, Classifier, freeze_statistics
from eqtrain.vision.preprocessing import Preprocessing
from eqtrain.vision.pretrained.loading import Pretrained
from eqtrain.vision.transformer import MLP, Attention, Branch

__all__ = [
    "MLP",
    "MODEL_NAMES",
    "TRUNCATED_STD",
    "Attention",
    "Augmentation",
    "Backbone",
    "BatchNorm",
    "Branch",
    "Classifier",
    "Conv",
    "Dense",
    "LayerNorm",
    "Preprocessing",
    "Pretrained",
    "RandAugment",
    "color_jitter",
    "create_backbone",
    "create_model",
    "cutmix",
    "freeze_statistics",
    "mixup",
    "partner",
    "random_crop",
    "random_erase",
    "random_flip",
    "split_key",
]
