from .attend import attention as attention
from .cross_entropy import linear_cross_entropy as linear_cross_entropy
from .stack import scan_layers as scan_layers
