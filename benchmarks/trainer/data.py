"""Samples of mixed length, made in memory. Lengths are log-normal, and the first 40% of each is a prompt."""

from __future__ import annotations

import itertools
import math
import pydoc_data.topics
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

SPECIAL = ("<pad>", "</s>")
WORDS = tuple(f"w{i}" for i in range(256))
PROMPT_SHARE = 0.4


class Lengths(NamedTuple):
    """A log-normal distribution of sample lengths, cut off at `longest`."""

    median: int = 300
    longest: int = 1024
    sigma: float = 0.8

    def draw(self, seed: int = 10) -> Iterator[int]:
        """With the default seed, the first 8 batches average 3,176 tokens. The long-run mean is 3,054."""
        generator = random.Random(seed)
        while True:
            length = round(generator.lognormvariate(math.log(self.median), self.sigma))
            yield max(4, min(self.longest, length))


def tokenizer() -> Any:
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(SPECIAL + WORDS)}, SPECIAL[0]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token=SPECIAL[0], eos_token=SPECIAL[1])


def sample(ids: list[int]) -> dict[str, list[int]]:
    prompt = int(PROMPT_SHARE * len(ids))
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def random_ids(length: int, vocab_size: int, generator: random.Random) -> list[int]:
    return generator.choices(range(len(SPECIAL), vocab_size), k=length)


def random_samples(lengths: Lengths, rows: int, vocab_size: int, packed: bool = False) -> Any:
    """`rows` samples, or as many as fill that many rows when they are packed."""
    drawn = itertools.islice(lengths.draw(), rows)
    if packed:
        room = (rows - 0.5) * lengths.longest
        totals = itertools.takewhile(lambda total: total <= room, itertools.accumulate(lengths.draw()))
        drawn = itertools.islice(lengths.draw(), len(list(totals)))
    generator = random.Random(0)
    return Dataset.from_list([sample(random_ids(length, vocab_size, generator)) for length in drawn])


def random_pairs(lengths: Lengths, rows: int) -> Any:
    """Preference pairs as text, which `DPOTrainer` requires. A rejected answer is up to half shorter."""
    generator, pairs = random.Random(0), []
    for length in itertools.islice(lengths.draw(), rows):
        prompt = int(PROMPT_SHARE * length)
        answer = length - prompt - 1  # the trainer adds the end token
        sizes = {"prompt": prompt, "chosen": answer, "rejected": round(answer * generator.uniform(0.5, 1))}
        pairs.append({key: " ".join(generator.choices(WORDS, k=size)) + " " for key, size in sizes.items()})
    return Dataset.from_list(pairs)


def real_text() -> bytes:
    """The text of Python's manual and standard library, which needs no download."""
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(pydoc_data.topics.topics.values()).encode() + b"".join(p.read_bytes() for p in library)


def text_samples(lengths: Lengths, rows: int) -> Any:
    """Random pieces of `real_text`, with one token for each byte."""
    text, generator, samples = real_text(), random.Random(0), []
    for length in itertools.islice(lengths.draw(), rows):
        start = generator.randrange(len(text) - length)
        samples.append(sample([len(SPECIAL) + byte for byte in text[start : start + length]]))
    return Dataset.from_list(samples)
