"""The Hugging Face architectures that we import and export. Where several fit, an export takes the first."""

from llm.convert.architectures.base import Architecture
from llm.convert.architectures.decoders import GPT1, GPT2, GPTNeo, GPTNeoX, Llama
from llm.convert.architectures.encoder_decoders import BART, T5, T5Encoder
from llm.convert.architectures.encoders import ALBERT, BERT, ELECTRA, DistilBERT, RoBERTa, XLMRoBERTa, XLNet

ARCHITECTURES: tuple[Architecture, ...] = (
    GPT2(),
    GPT1(),
    GPTNeo(),
    Llama(),
    GPTNeoX(),
    BERT(),
    RoBERTa(),
    XLMRoBERTa(),
    DistilBERT(),
    ELECTRA(),
    ALBERT(),
    XLNet(),
    T5(),
    T5Encoder(),
    BART(),
)
