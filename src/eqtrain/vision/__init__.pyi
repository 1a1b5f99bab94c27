from .augment.mixing import cutmix as cutmix, mixup as mixup, partner as partner
from .augment.pipeline import Augmentation as Augmentation
from .augment.randaugment import RandAugment as RandAugment
from .augment.regions import (
    color_jitter as color_jitter,
    random_crop as random_crop,
    random_erase as random_erase,
    random_flip as random_flip,
)
from .catalogue import (
    MODEL_NAMES as MODEL_NAMES,
    create_backbone as create_backbone,
    create_model as create_model,
)
from .layers import (
    TRUNCATED_STD as TRUNCATED_STD,
    BatchNorm as BatchNorm,
    Conv as Conv,
    Dense as Dense,
    LayerNorm as LayerNorm,
    conv_transpose as conv_transpose,
    map_pixels as map_pixels,
    split_key as split_key,
)
from .model import (
    Backbone as Backbone,
    Classifier as Classifier,
    freeze_statistics as freeze_statistics,
)
from .preprocessing import Preprocessing as Preprocessing
from .pretrained.loader import Pretrained as Pretrained
from .transformer import MLP as MLP, Attention as Attention, Branch as Branch
from .wrapped import Wrapped as Wrapped
