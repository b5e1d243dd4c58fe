"""Collators: each objective's half on the host, which says what samples it needs and makes batches of them.

They import no JAX, so that the data loader's workers start quickly.
"""

from llm.objectives.collators.base import Collator
from llm.objectives.collators.causal import CausalCollator, PrefixCollator
from llm.objectives.collators.denoising import DenoisingCollator
from llm.objectives.collators.masked import MaskedCollator, ReplacedTokenCollator
from llm.objectives.collators.word2vec import Word2VecCollator
from llm.objectives.collators.xlnet import PermutationCollator

COLLATORS: dict[str, type[Collator]] = {
    "causal": CausalCollator,
    "prefix": PrefixCollator,
    "masked": MaskedCollator,
    "replaced_token": ReplacedTokenCollator,
    "permutation": PermutationCollator,
    "denoising": DenoisingCollator,
    "pairs": DenoisingCollator,
    "skipgram": Word2VecCollator,
    "cbow": Word2VecCollator,
    "custom": Collator,
}
