"""The objective of each `objective.kind`. Its collator is in `collators.COLLATORS`."""

from llm.objectives.base import Objective
from llm.objectives.electra import ReplacedToken
from llm.objectives.lm import LanguageModeling
from llm.objectives.word2vec import Word2Vec
from llm.objectives.xlnet import Permutation

OBJECTIVES: dict[str, type[Objective]] = {
    "causal": LanguageModeling,
    "prefix": LanguageModeling,
    "masked": LanguageModeling,
    "denoising": LanguageModeling,
    "pairs": LanguageModeling,
    "replaced_token": ReplacedToken,
    "permutation": Permutation,
    "skipgram": Word2Vec,
    "cbow": Word2Vec,
    "custom": Objective,
}
