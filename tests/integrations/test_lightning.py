"""Lightning's Trainer against a hand-written loop."""

import copy

import lightning
import pytest
import torch
from lightning.pytorch.utilities.data import extract_batch_size
from torch.utils.data import DataLoader

import keyedbatch as kb
from keyedbatch import BatchedDict
from tests.integrations.test_ddp import Net, assert_same, loss_of, make_step

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
    pytest.mark.filterwarnings("ignore:.*isinstance.treespec, LeafSpec.*is deprecated"),
    pytest.mark.filterwarnings("ignore:GPU available but not used"),
    pytest.mark.filterwarnings("ignore:You defined a `validation_step` but have no"),
]
SIZES = pytest.mark.parametrize("size", [(10,), (10, 3)], ids=str)


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.seen = net, []

    def forward(self, b):
        self.seen.append(b)
        return self.net(b, ragged=True)

    def training_step(self, b):
        return loss_of(self(b))

    def validation_step(self, b):
        self.log("loss", loss_of(self(b)), batch_size=b.numel())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.fixture
def make_trainer(tmp_path):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lambda **options: lightning.Trainer(
        accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, default_root_dir=tmp_path, **quiet, **options
    )


def named_step(size):
    data = make_step(size)
    data.names = ["env", "time"][: len(size)]
    return data


def fitted(net, batches):
    net = copy.deepcopy(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for b in batches:
        optimizer.zero_grad()
        loss_of(net(b, ragged=True)).backward()
        optimizer.step()
    return net


LOADERS = {
    "rows": lambda data: DataLoader(data.rows(), batch_size=4),
    "worker": lambda data: DataLoader(data.rows(), batch_size=4, num_workers=1, persistent_workers=True),
    "batches": lambda data: data.batches(4),
}


@SIZES
@pytest.mark.parametrize("loader", LOADERS)
def test_fit_and_validate(make_trainer, size, loader):
    data, module, trainer = named_step(size), Module(Net()), make_trainer()
    expected = fitted(module.net, data.split(4))
    trainer.fit(module, LOADERS[loader](data), LOADERS[loader](data))
    for seen, b in zip(module.seen, data.split(4) * 2, strict=True):
        assert_same(seen, b)
    torch.testing.assert_close(module.net.state_dict(), expected.state_dict())
    torch.testing.assert_close(trainer.callback_metrics["loss"], loss_of(expected(data, ragged=True)))


@SIZES
def test_predict(make_trainer, size):
    data, module = named_step(size), Module(Net())
    parts = make_trainer().predict(module, DataLoader(data.rows(), batch_size=4))
    assert [part.batch_size[0] for part in parts] == [4, 4, 2]
    assert_same(torch.cat(parts), module(data))


def test_several_loaders(make_trainer):
    class Joined(Module):
        def training_step(self, parts):
            return super().training_step(torch.cat([parts["a"], parts["b"]]))

    a, b, module = make_step((4, 3), 1), make_step((4, 3), 2), Joined(Net())
    expected = fitted(module.net, map(torch.cat, zip(a.split(2), b.split(2))))
    make_trainer().fit(module, {"a": DataLoader(a.rows(), batch_size=2), "b": DataLoader(b.rows(), batch_size=2)})
    torch.testing.assert_close(module.net.state_dict(), expected.state_dict())


def test_steps_can_return_and_log_containers(make_trainer):
    class Returning(Module):
        def training_step(self, b):
            out = self(b)
            self.log_dict(out.select("obs").mean(), on_step=False, on_epoch=True, batch_size=b.numel())
            return BatchedDict(loss=loss_of(out), out=out)

        def on_train_batch_end(self, outputs, b, index):
            assert outputs["out"].batch_size == b.batch_size and outputs["out"]["id"] == b["id"]

    data, module, trainer = make_step((4, 3)), Returning(Net()), make_trainer()
    expected, mean = fitted(module.net, [data]), module.net(data).obs.mean()
    trainer.fit(module, DataLoader(data.rows(), batch_size=4))
    torch.testing.assert_close(module.net.state_dict(), expected.state_dict())
    torch.testing.assert_close(trainer.callback_metrics["obs"], mean)


@SIZES
def test_mixed_precision(make_trainer, size):
    data, module = named_step(size), Module(Net())
    (out,) = make_trainer(precision="bf16-mixed").predict(module, DataLoader(data.rows(), batch_size=10))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(out, module(data))


@SIZES
@pytest.mark.parametrize(("precision", "dtype"), [("64-true", torch.float64), ("bf16-true", torch.bfloat16)])
def test_true_precision_casts_every_leaf(make_trainer, size, precision, dtype):
    data, module = make_step(size), Module(Net())
    (out,) = make_trainer(precision=precision).predict(module, DataLoader(data.rows(), batch_size=10))
    assert_same(module.seen[0], data.to(dtype))
    assert_same(out, module(data.to(dtype)))


def test_transfer_moves_every_leaf():
    data = named_step((4, 3))
    moved = Module(Net()).transfer_batch_to_device(data, torch.device("meta"), 0)
    assert (moved.device.type, type(moved), moved.batch_size) == ("meta", type(data), (4, 3))
    assert (moved.names, moved["id"]) == (data.names, data["id"])


def test_logging_weighs_batches_by_rows_not_keys(make_trainer):
    class Mean(lightning.LightningModule):
        def validation_step(self, b):
            self.log("mean", b["x"].mean())

    data = BatchedDict(x=torch.arange(10.0), next={"x": torch.ones(10, 2)})
    assert make_trainer().validate(Mean(), DataLoader(data.rows(), batch_size=4), verbose=False) == [{"mean": 4.5}]


def test_logging_warns_that_it_cannot_count_the_rows_of_a_ragged():
    with pytest.warns(UserWarning, match="batch_size=batch_size"):
        extract_batch_size(BatchedDict(words=kb.Ragged([[1], [2, 3], [4]]), label=[0, 1, 0]))


def test_a_container_is_not_a_dataset(make_trainer):
    with pytest.raises(TypeError, match=r"rows\(\)"):
        make_trainer().fit(Module(Net()), DataLoader(make_step((10,)), batch_size=2))


def test_a_container_in_place_of_a_loader_gives_single_rows_or_raises(make_trainer):
    """Lightning takes any dict for a collection of loaders, and iterates over each leaf."""

    class Recording(Module):
        def training_step(self, b):
            self.seen.append(b)
            return self.net.obs(b.obs).sum()

    data, module = make_step((3,)), Recording(Net())
    make_trainer().fit(module, data.select("obs", "next"))
    assert module.seen == list(data.select("obs", "next").rows())
    for key in ["id", "words"]:
        with pytest.raises(ValueError, match="pytree transform"):
            make_trainer().fit(module, data.select("obs", key))
