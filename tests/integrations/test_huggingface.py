"""transformers and accelerate with DistilBERT and its tokenizer, against the same calls on plain dicts."""

import copy
import functools
import os

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import concatenate, send_to_device, slice_tensors
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

import keyedbatch as kb
from keyedbatch import BatchedDict
from tests.integrations.test_ddp import Net, assert_same, check_case, gradients, loss_of, make_step, run_cases
from tests.ranks import run_ranks

NAME = "distilbert/distilbert-base-uncased"
TEXTS = [
    "Good.",
    "A slow film that never finds its feet.",
    "I would watch it again tomorrow.",
    "Dull.",
    "The cast does what it can with a thin script, which is not much.",
    "Funny and warm.",
    "Far too long.",
]
LABELS = [1, 0, 1, 0, 0, 1, 0]
SIZES = pytest.mark.parametrize("size", [(7,), (7, 3)], ids=str)

pad_tokens = functools.partial(kb.collate, pad={"input_ids": 0}, masks={"input_ids": "attention_mask"})


class Encoded(BatchedDict):
    input_ids: Tensor
    attention_mask: Tensor


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def forget_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    forget_accelerator()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME)


@pytest.fixture(scope="module")
def bert():
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(
        NAME, dropout=0, attention_dropout=0, seq_classif_dropout=0
    )


@pytest.fixture
def encode(tokenizer):
    """The oracle's input: some rows as a plain dict, padded by the tokenizer."""

    def encode(rows=slice(None), **options):
        encoding = tokenizer(TEXTS[rows], padding=True, return_tensors="pt", return_token_type_ids=False, **options)
        return {**encoding, "labels": torch.tensor(LABELS[rows])}

    return encode


@pytest.fixture
def samples(tokenizer):
    return [{"input_ids": ids, "labels": label} for ids, label in zip(tokenizer(TEXTS)["input_ids"], LABELS)]


@pytest.fixture
def make_trainer(tmp_path):
    def make_trainer(model, data_collator, train_dataset=None, **options):
        args = TrainingArguments(
            tmp_path,
            use_cpu=True,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            train_sampling_strategy="sequential",
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        return Trainer(model, args, data_collator, train_dataset)

    return make_trainer


def fitted(model, batches):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
    return model


def outcome(model, batch):
    output = model(**batch)
    return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))


@pytest.mark.parametrize("tensors", ["pt", "np", None])
def test_tokenizer_output(bert, tokenizer, encode, tensors):
    b = Encoded(tokenizer(TEXTS, padding=True, return_tensors=tensors), labels=LABELS)
    assert b.batch_size == (7,)
    torch.testing.assert_close(outcome(bert, b[[1, 4]]), outcome(bert, encode(slice(1, 5, 3))))


def test_unpadded_tokenizer_output_is_refused(tokenizer):
    with pytest.raises(ValueError, match=r"input_ids.*kb\.pad"):
        BatchedDict(tokenizer(TEXTS))


@pytest.mark.parametrize(("side", "multiple_of"), [("right", None), ("left", 8)])
def test_collate_goes_straight_into_the_model(bert, encode, samples, side, multiple_of):
    b = pad_tokens(samples, side=side, multiple_of=multiple_of)
    expected = encode(padding_side=side, pad_to_multiple_of=multiple_of)
    kb.assert_close(b, expected, check_dtype=False)
    torch.testing.assert_close(outcome(bert, b), outcome(bert, expected))


def test_collate_pads_encodings_as_the_tokenizer_does(tokenizer):
    b = kb.collate([tokenizer(text) for text in TEXTS], pad=True)
    kb.assert_close(b, dict(tokenizer(TEXTS, padding=True, return_tensors="pt")))


def test_ragged_tokens_and_model_output(bert, tokenizer):
    tokens = kb.Ragged(tokenizer(TEXTS)["input_ids"])
    with torch.no_grad():
        output = BatchedDict(bert.distilbert(tokens.padded(), tokens.mask()), text=TEXTS)
        alone = [bert.distilbert(row[None])[0][0].mean(0) for row in tokens]
    assert output.batch_size == (7,)
    pooled = tokens.with_padded(output["last_hidden_state"]).pool("mean")
    torch.testing.assert_close(pooled, torch.stack(alone), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("source", ["samples", "rows"])
def test_trainer_trains_evaluates_and_predicts(make_trainer, bert, encode, samples, source):
    if source == "samples":
        data, collator = samples, pad_tokens
    else:
        data, collator = Encoded(encode(), text=TEXTS).rows(), kb.collate  # The Trainer drops the unused column.
    expected = fitted(bert, [encode(slice(4)), encode(slice(4, None))])
    trainer = make_trainer(copy.deepcopy(bert), collator, data)
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), expected.state_dict())
    with torch.no_grad():
        output = expected(**encode())
    trainer.compute_metrics = lambda prediction: {"rows": len(prediction.label_ids)}
    metrics = trainer.evaluate(data)
    assert (metrics["eval_rows"], metrics["eval_loss"]) == (7, pytest.approx(output.loss.item(), abs=1e-4))
    prediction = trainer.predict(data)
    assert prediction.label_ids.tolist() == LABELS
    torch.testing.assert_close(torch.from_numpy(prediction.predictions), output.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("remove_unused_columns", [True, False])
@pytest.mark.parametrize("padding", [True, False])
def test_rows_feed_the_collators_of_transformers(make_trainer, bert, tokenizer, encode, padding, remove_unused_columns):
    collator = DataCollatorWithPadding(tokenizer) if padding else default_data_collator
    trainer = make_trainer(bert, collator, BatchedDict(encode()).rows(), remove_unused_columns=remove_unused_columns)
    kb.assert_close(torch.cat(list(map(BatchedDict, trainer.get_train_dataloader()))), encode())


@pytest.mark.parametrize("method", ["train", "predict"])
def test_a_container_is_not_a_dataset(make_trainer, bert, encode, method):
    b = BatchedDict(encode())
    trainer = make_trainer(bert, kb.collate, b)
    with pytest.raises(TypeError, match=r"rows\(\)"):
        trainer.train() if method == "train" else trainer.predict(b)


def test_evaluate_takes_a_container_for_several_datasets_and_fails(make_trainer, bert, encode):
    with pytest.raises(AttributeError, match="'Tensor' object"):
        make_trainer(bert, kb.collate).evaluate(BatchedDict(encode()))


def test_label_smoothing_pops_the_labels_so_they_cannot_be_a_declared_field(make_trainer, bert, encode):
    class Labelled(Encoded):
        labels: Tensor

    trainer = make_trainer(bert, kb.collate, label_smoothing_factor=0.1, remove_unused_columns=False)
    with torch.no_grad():
        expected = nn.functional.cross_entropy(bert(**encode()).logits, torch.tensor(LABELS), label_smoothing=0.1)
    assert trainer.evaluate(Encoded(encode()).rows())["eval_loss"] == pytest.approx(expected.item(), abs=1e-4)
    with pytest.raises(ValueError, match=r"labels.*Labelled requires"):
        trainer.evaluate(Labelled(encode()).rows())


class Wrapped(nn.Module):
    """The Trainer calls `model(**batch)`, so a model that takes a container finds it under a key."""

    def __init__(self, keep=("obs", "next", "agents", "words"), ragged=False):
        super().__init__()
        self.net, self.keep, self.ragged, self.seen = Net(), keep, ragged, []

    def forward(self, step, labels):
        self.seen.append(step)
        out = self.net(step, self.ragged)
        return {"loss": loss_of(out), "out": out.select(*self.keep)}


def labelled(size):
    return BatchedDict(step=make_step(size), labels=torch.arange(size[0]))


def collator_for(size):
    """One row of a Ragged with one batch dimension is a plain tensor, so samples cannot tell that it was ragged."""
    return functools.partial(kb.collate, ragged=[("step", "words")] if len(size) == 1 else ())


@SIZES
@pytest.mark.parametrize("stream", [False, True], ids=["dataset", "stream"])
def test_trainer_with_every_kind_of_leaf(make_trainer, size, stream):
    data, model = labelled(size), Wrapped()
    rows = Stream(data.rows()) if stream else data.rows()
    expected = fitted(model, data.split(4))
    trainer = make_trainer(model, collator_for(size) if stream else kb.collate, rows, remove_unused_columns=False)
    trainer.train()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    prediction = trainer.predict(rows)
    for seen, b in zip(model.seen, data.split(4) * 2, strict=True):
        assert_same(seen.exclude("split"), b["step"].exclude("split"))
    assert_same(prediction.predictions, expected(**data)["out"])
    assert prediction.label_ids.tolist() == list(range(7))


@SIZES
def test_removing_unused_columns_keeps_nested_containers_whole(make_trainer, size):
    data = labelled(size)
    trainer = make_trainer(Wrapped(), collator_for(size), (data | {"unused": torch.zeros(7)}).rows())
    batch = torch.cat(list(trainer.get_train_dataloader()))
    assert_same(batch.exclude(("step", "split")), data.exclude(("step", "split")))


@pytest.mark.parametrize("keys", [["obs", "id", "words"], ["obs", "split"]], ids=str)
def test_two_batch_dims_through_the_trainers_column_filter(make_trainer, keys):
    """The filter turns each row into a plain dict, so the collator must be told the number of batch dimensions."""
    data = make_step((7, 3)).select(*keys)
    trainer = make_trainer(Wrapped(), functools.partial(kb.collate, batch_dims=2), data.rows(), label_names=keys)
    kb.assert_close(torch.cat(list(trainer.get_train_dataloader())), torch.stack(list(data.rows())))


@pytest.mark.parametrize("key", ["id", "split", "words"])
def test_trainer_refuses_predictions_that_are_not_tensors(make_trainer, key):
    trainer = make_trainer(Wrapped(["obs", key], ragged=True), kb.collate, remove_unused_columns=False)
    with pytest.raises(TypeError, match="Unsupported type"):
        trainer.predict(labelled((7,)).rows())


def test_accelerate_trains_distilbert(bert, encode, samples):
    accelerator, model = Accelerator(cpu=True), copy.deepcopy(bert)
    loader = DataLoader(samples, batch_size=4, collate_fn=pad_tokens)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
    for b, rows in zip(loader, [4, 3], strict=True):
        assert b.batch_size == (rows,)
        optimizer.zero_grad()
        accelerator.backward(model(**b).loss)
        optimizer.step()
    expected = fitted(bert, [encode(slice(4)), encode(slice(4, None))])
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_accelerate_moves_every_leaf():
    b = make_step((4, 3))
    b.names = ["env", "time"]
    moved = send_to_device(b, "meta")
    assert (moved.device.type, type(moved), moved.batch_size) == ("meta", type(b), (4, 3))
    assert (moved.names, moved["id"]) == (b.names, b["id"])


@SIZES
@pytest.mark.parametrize("ragged", [False, True])
def test_accelerate_mixed_precision(size, ragged):
    b, net = make_step(size), Net()
    with torch.autocast("cpu", torch.bfloat16):
        expected = net(b, ragged).float()
    assert_same(Accelerator(cpu=True, mixed_precision="bf16").prepare(net)(b, ragged), expected)


@pytest.mark.parametrize("key", ["id", "split", "words"])
def test_accelerate_refuses_to_concatenate_what_is_not_a_tensor(key):
    with pytest.raises(TypeError, match="only concatenate tensors"):
        concatenate([make_step((4,)).select("obs", key)] * 2)


@pytest.mark.parametrize("key", ["id", "words"])
def test_accelerate_slices_only_tensors_which_leaves_no_batch(key):
    b = make_step((4, 3))
    assert_same(slice_tensors(only_tensors(b), slice(2)), only_tensors(b)[:2])
    part = slice_tensors(b.select("obs", key), slice(2))
    with pytest.raises(IndexError, match=f"'{key}' has 4 rows"):
        part[0]


def accelerator_on(rank, **options):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
    assert accelerator.num_processes == 2
    return accelerator


def only_tensors(b):
    return b.select("obs", "next", "agents")


def sharded_training(rank, size):
    accelerator, data, plain = accelerator_on(rank), make_step(size), Net()
    model, loader = accelerator.prepare(copy.deepcopy(plain), DataLoader(data.rows(), batch_size=4))
    (b,) = loader
    assert_same(b, data.split(4)[rank])
    accelerator.backward(loss_of(model(b)))
    loss_of(plain(data)).backward()
    torch.testing.assert_close(gradients(model.module), gradients(plain))


def gathering(rank, size, dispatch):
    accelerator, data = accelerator_on(rank, dispatch_batches=dispatch), only_tensors(make_step(size))
    parts = []
    for b in accelerator.prepare(DataLoader(data.rows(), batch_size=2)):
        assert (b.batch_size, b["agents"].batch_size) == ((2, *size[1:]), (2, *size[1:], 2))
        parts.append(accelerator.gather_for_metrics(b))
    assert_same(torch.cat(parts), data)


def gathering_other_leaves_as_rows(rank):
    accelerator, data = accelerator_on(rank), make_step((7,))
    rows = []
    for b in accelerator.prepare(DataLoader(data.rows(), batch_size=2)):
        with pytest.raises(TypeError, match="Unsupported types"):
            accelerator.gather(b)
        # Given other leaves than tensors, it iterates over its argument, and a dict yields its keys.
        assert accelerator.gather_for_metrics(b)[0] == "obs"
        rows += accelerator.gather_for_metrics(b.split(1), use_gather_object=True)
    assert_same(torch.cat(rows), data)


def dispatching_refuses_other_leaves(rank):
    loader = DataLoader(make_step((8,)).select("obs", "id").rows(), batch_size=2)
    loader = accelerator_on(rank, dispatch_batches=True, split_batches=True).prepare(loader)
    with pytest.raises(TypeError, match="Unsupported types"):
        next(iter(loader))


def splitting_between_processes(rank):
    accelerator, b = accelerator_on(rank), BatchedDict(x=range(4), id=list("abcd"))
    with pytest.raises(ValueError, match="batch_size"), accelerator.split_between_processes(b):
        pass
    with accelerator.split_between_processes(b.to_dict()) as part:
        assert_same(BatchedDict(part), b.chunk(2)[rank])


CASES = {f"training-{len(size)}d": (sharded_training, size) for size in [(8,), (8, 3)]}
CASES |= {
    f"gathering-{len(size)}d{'-dispatched' * dispatch}": (gathering, size, dispatch)
    for size in [(7,), (7, 3)]
    for dispatch in [False, True]
}
CASES |= {
    fn.__name__: (fn,)
    for fn in [gathering_other_leaves_as_rows, splitting_between_processes, dispatching_refuses_other_leaves]
}


@pytest.fixture(scope="module")
def outcomes():
    return run_ranks(run_cases, 2, CASES)


@pytest.mark.parametrize("name", CASES)
def test_accelerate_on_two_ranks(outcomes, name):
    check_case(outcomes, name)
