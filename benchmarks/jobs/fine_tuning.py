"""Fine-tuning: from a Parquet file of tokens and labels to padded batches of similar lengths."""

import tempfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from tokenizers import Tokenizer, models
from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerFast

import keyedbatch as kb
from benchmarks.jobs.job import HAND, OURS, Job, trainer

ROWS, BATCH, VOCABULARY = 4096, 32, 256
PADDING = {"input_ids": 0, "labels": -100}


def buckets(lengths):
    """Rows of similar length, in a shuffled order of batches."""
    batches = np.argsort(lengths, kind="stable").reshape(-1, BATCH)
    return np.random.default_rng(0).permutation(batches)


def jobs():
    random = np.random.default_rng(0)
    tokens = [random.integers(1, VOCABULARY, length) for length in random.integers(8, 400, ROWS)]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel({"pad": 0}, "pad")), pad_token="pad"
    )
    collator = DataCollatorForSeq2Seq(tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.parquet"
        pq.write_table(pa.table({"id": [f"doc-{n}" for n in range(ROWS)], "input_ids": tokens, "labels": tokens}), path)

        def ours(model):
            corpus = kb.from_arrow(pq.read_table(path))
            for rows in buckets(corpus["input_ids"].lengths[0].numpy()):
                model(**corpus[rows].padded(PADDING, masks={"input_ids": "attention_mask"}))

        def with_datasets(model):
            table = pq.read_table(path)
            corpus = datasets.Dataset(table, fingerprint="train")
            for rows in buckets(pc.list_value_length(table["input_ids"]).to_numpy()):
                samples = corpus.__getitems__(rows.tolist())
                ids = [sample.pop("id") for sample in samples]
                batch = collator(samples)
                model(id=ids, **{**batch, "attention_mask": batch["attention_mask"].bool()})

        def by_hand(model):
            table = pq.read_table(path)
            ids, lists = table["id"].to_pylist(), {key: table[key].combine_chunks() for key in PADDING}
            values = {key: array.values.to_numpy() for key, array in lists.items()}
            offsets = lists["input_ids"].offsets.to_numpy()
            lengths = np.diff(offsets)
            for rows in buckets(lengths):
                steps = np.arange(lengths[rows].max())
                mask, places = steps < lengths[rows, None], offsets[rows, None] + steps
                batch = {key: np.where(mask, values[key].take(places, mode="clip"), PADDING[key]) for key in PADDING}
                tensors = {key: torch.from_numpy(array) for key, array in (batch | {"attention_mask": mask}).items()}
                model(id=[ids[row] for row in rows.tolist()], **tensors)

        net = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 32), torch.nn.Linear(32, VOCABULARY))

        def loss(input_ids, labels, **_):
            return torch.nn.functional.cross_entropy(net(input_ids[:, :-1]).flatten(0, 1), labels[:, 1:].flatten())

        yield Job("Fine-tuning", {OURS: ours, "datasets": with_datasets, HAND: by_hand}, trainer(net, loss))
