"""Benchmarks Word2Vec against gensim's, on the same words and settings: speed, scores and nearest neighbours.

python -m tools.bench_word2vec DATA/corpora/{books,wikipedia,web_c4}.jsonl.gz
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from gensim.models import KeyedVectors, Word2Vec
from gensim.test.utils import datapath

import llm
from llm.cli.console import print_table
from llm.convert.job import ConvertOptions, convert
from llm.convert.opening import open_model
from llm.data.corpus import Corpus
from llm.readers.inputs import Texts, open_inputs
from llm.tokenizer import load_tokenizer
from llm.tokenizer.training import train_words
from testing.synthetic import prepare_texts

_PROBES = ("king", "three", "monday", "red", "france", "walked", "ship", "happy")
_SENTENCE = 10_000  # gensim ignores the rest of a longer one


def sentences(corpus: Corpus) -> list[list[str]]:
    """The training text, without the special tokens that we drop too."""
    tokenizer, ids = corpus.tokenizer(), corpus.read_train(0, corpus.train_tokens)
    pieces, special = tokenizer.vocabulary(), set(tokenizer.special_tokens.values())
    parts = np.split(ids, np.flatnonzero(ids == tokenizer.eos))
    documents = ([pieces[i] for i in part.tolist() if i not in special] for part in parts)
    return [text[n : n + _SENTENCE] for text in documents for n in range(0, len(text), _SENTENCE)]


def ours(recipe: llm.Recipe, folder: Path) -> tuple[KeyedVectors, float]:
    """The seconds leave out compiling and saving, as gensim's leave out counting the words."""
    lines = []
    llm.train(recipe, folder, on_log=lines.append)
    convert(open_model(folder), folder / "vectors.txt", ConvertOptions("word2vec"))
    seconds = (lines[-1]["time"] - lines[0]["time"]) * lines[-1]["step"] / (lines[-1]["step"] - 1)
    return KeyedVectors.load_word2vec_format(folder / "vectors.txt"), seconds


def theirs(recipe: llm.Recipe, text: list[list[str]], epochs: int) -> tuple[KeyedVectors, float]:
    objective = recipe.objective
    model = Word2Vec(
        vector_size=recipe.model.width,
        window=objective.window,
        negative=objective.negatives,
        sample=objective.subsample,
        sg=objective.kind == "skipgram",
        alpha=0.025 if objective.kind == "skipgram" else 0.05,  # the released program's
        min_count=1,
        workers=os.cpu_count(),
        seed=recipe.train.seed,
    )
    model.build_vocab(text)
    started = time.perf_counter()
    model.train(text, total_examples=len(text), epochs=epochs)
    return model.wv, time.perf_counter() - started


def scores(vectors: KeyedVectors) -> list[float]:
    pairs = (
        vectors.evaluate_word_pairs(datapath(name))[1][0] for name in ("wordsim353.tsv", "simlex999.txt")
    )
    return [*pairs, vectors.evaluate_word_analogies(datapath("questions-words.txt"))[0]]


def nearest(vectors: KeyedVectors, word: str, count: int) -> list[str]:
    return [other for other, _ in vectors.most_similar(word, topn=count)]


def overlap(one: KeyedVectors, other: KeyedVectors, probes: list[str]) -> float:
    return statistics.mean(len({*nearest(one, w, 10)} & {*nearest(other, w, 10)}) / 10 for w in probes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--recipes", nargs="+", default=["skipgram-tiny", "cbow-tiny"])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--vocab-size", type=int, default=16_000)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3, help="each has a seed of its own")
    options = parser.parse_args()
    table = [("Recipe", "By", "Tokens/s", "WordSim-353", "SimLex-999", "Analogies", "Shared neighbours")]
    with tempfile.TemporaryDirectory() as temporary:
        folder, texts = Path(temporary), Texts(open_inputs(options.inputs))
        (folder / "words.json").write_bytes(train_words(texts, options.vocab_size, 10**8))
        prepare_texts(texts, load_tokenizer(str(folder / "words.json")), folder / "corpus")
        corpus = Corpus(folder / "corpus")
        text = sentences(corpus)
        tokens = options.epochs * corpus.train_tokens
        settings = [f"data.corpora.text.path={corpus.path}", f"train.tokens={tokens}", *options.set]
        for name in options.recipes:
            runs = {"llm": [], "gensim": []}
            for seed in range(options.rounds):
                recipe = llm.load_recipe(
                    name, [*settings, "eval.every=0", "checkpoint.every=0", f"train.seed={seed}"]
                )
                runs["llm"].append(ours(recipe, folder / f"{name}-{seed}"))
                runs["gensim"].append(theirs(recipe, text, options.epochs))
            reference = runs["gensim"][-1][0]  # the first round of each is compared with it
            for by, rounds in runs.items():
                means = np.mean([scores(vectors) for vectors, _ in rounds], axis=0)
                shared = overlap(rounds[0][0], reference, reference.index_to_key[:2000])
                rate = tokens / statistics.median(seconds for _, seconds in rounds)
                table.append((name, by, f"{rate:,.0f}", *(f"{x:.3f}" for x in (*means, shared))))
                for word in filter(reference.has_index_for, _PROBES):
                    print(f"{name}, {by}: {word}: {' '.join(nearest(rounds[0][0], word, 5))}")
    print_table(table, left=2)


if __name__ == "__main__":
    main()
