"""What the check of a collate function costs, as a multiple of the function's own CPU time.

Run `python -m benchmarks.collate_check`.
"""

import random
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence

from dpgrad.data.collate_check.check import CheckedCollate

WORDS = ["[PAD]", "[UNK]", "[MASK]", *(f"w{number}" for number in range(1000))]
BATCHES = 100


def stack(rows: list[Any]) -> Any:
    return torch.stack([x for x, _ in rows]), torch.tensor([y for _, y in rows])


def pad(rows: list[Any]) -> Any:
    return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])


def workloads(size: int) -> dict[str, tuple[list[Any], Callable[[list[Any]], Any]]]:
    """Return {name: (`size` rows, the collate function for them)}."""
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]", mask_token="[MASK]"
    )
    texts = [" ".join(random.choices(WORDS[3:], k=random.randint(16, 128))) for _ in range(size)]
    features = [dict(tokenizer(text)) for text in texts]
    return {
        "stack, 3x32x32": ([(torch.randn(3, 32, 32), 1) for _ in range(size)], stack),
        "stack, 3x128x128": ([(torch.randn(3, 128, 128), 1) for _ in range(size)], stack),
        "pad_sequence": ([torch.tensor(row["input_ids"]) for row in features], pad),
        "cat, unequal rows": ([torch.randn(random.randint(1, 16), 64) for _ in range(size)], torch.cat),
        "tokenizer": (texts, lambda rows: tokenizer(rows, padding=True, return_tensors="pt")),
        "DataCollatorWithPadding": (features, transformers.DataCollatorWithPadding(tokenizer)),
        "MLM masking": (features, transformers.DataCollatorForLanguageModeling(tokenizer)),
    }


def milliseconds(collate: Callable[[list[Any]], Any], rows: list[Any], batches: int) -> float:
    start = time.process_time()
    for _ in range(batches):
        collate(list(rows))
    return (time.process_time() - start) / batches * 1000


def main() -> None:
    torch.set_num_threads(1)
    for size in (32, 256):
        for name, (rows, collate) in workloads(size).items():
            checked = CheckedCollate(collate, name)
            # Two of the batches that are timed get the thorough check.
            milliseconds(checked, rows, 33)
            plain = milliseconds(collate, rows, BATCHES // 4)
            with_check = milliseconds(checked, rows, BATCHES)
            print(f"{name:25} batch {size:3}: {plain:6.2f} ms, checked {with_check:6.2f} ms, {with_check / plain:.2f}x")


if __name__ == "__main__":
    main()
