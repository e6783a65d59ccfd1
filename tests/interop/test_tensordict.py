import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, UnbatchedTensor, lazy_stack, tensorclass
from torch import ones

import keyedbatch as kb
from keyedbatch import BatchedDict, Column, Constant, Ragged
from tests.ways_in import check_record


@tensorclass
class Fields:
    a: torch.Tensor
    s: object


def test_a_tensorclass_and_a_tensordict_by_every_way_in():
    check_record(lambda a, s: Fields(a=a, s=NonTensorStack(*s), batch_size=[3]))
    check_record(lambda a, s: TensorDict(a=a, s=NonTensorStack(*s), batch_size=[3]))


def test_a_tensorclass_keeps_its_batch_size_and_names():
    b = BatchedDict(Fields(a=ones(2, 3), s=None, batch_size=[2, 3], names=["env", "time"]))
    assert (b.batch_size, b.names, b["s"]) == ((2, 3), ["env", "time"], None)


def test_what_is_unbatched_becomes_a_constant():
    source = TensorDict(stop=NonTensorData([0, 2]), n=NonTensorData(5), mean=UnbatchedTensor(ones(2)), batch_size=[2])
    expected = {"stop": Constant([0, 2]), "n": Constant(5), "mean": Constant(ones(2))}
    assert BatchedDict(source)[0] == BatchedDict(inner=source)[0]["inner"] == expected


def test_objects_of_rows_stay_objects_and_follow_their_rows():
    source = TensorDict(x=ones(2), id=NonTensorStack(123456789, 0.5), batch_size=[2])
    b = BatchedDict(source)
    assert type(b["id"]) is Column and b["id"] == [123456789, 0.5]
    b[1] = source[0]
    assert b["id"] == [123456789, 123456789]


def test_rows_and_lazy_stacks():
    rows = [TensorDict(x=ones(3) * n, id=NonTensorData(f"s{n}"), sub={"y": n}) for n in range(2)]
    assert kb.collate(rows) == BatchedDict(lazy_stack(rows)) == BatchedDict(torch.stack(rows))


@pytest.mark.parametrize(
    "b",
    [
        BatchedDict(
            x=ones(2, 3),
            agents=BatchedDict(y=ones(2, 3, 4), batch_dims=3, names=["env", "time", "agent"]),
            id=[list("abc"), list("def")],
            tag="train",
            nothing=None,
            stop=Constant([0, 2]),
            mean=Constant(ones(5)),
            names=["env", "time"],
            batch_dims=2,
        ),
        BatchedDict(r=Ragged([[1.0], [2.0, 3.0]]), words=[["a", "b"], ["c", "d"]], same=["a", "a"], d=[{"k": 1}, {}]),
        BatchedDict(x=ones(3), tag="a", batch_size=[]),
        BatchedDict(batch_size=[4]),
    ],
    ids=["grid", "uneven", "row", "hollow"],
)
def test_there_and_back(b):
    td = b.to_tensordict()
    assert (td.batch_size, td.names) == (b.batch_size, b.names)
    back = BatchedDict(td)
    assert back == b and back.names == b.names


def test_tensors_are_shared_and_objects_follow_their_rows():
    b = BatchedDict(x=ones(2), words=[["a"], ["b", "c"]], stop=Constant([0, 2]))
    td = b.to_tensordict()
    assert td["x"] is b["x"] and (td[1]["words"], td[1]["stop"]) == (["b", "c"], [0, 2])


def test_a_deep_ragged_is_refused():
    with pytest.raises(ValueError, match=r"'r'.*pad"):
        BatchedDict(r=Ragged([[[1]]])).to_tensordict()


def test_create_replaces_the_batch_size_of_a_tensordict(tmp_path):
    assert kb.create(tmp_path / "f", TensorDict(x=ones(256, 3), batch_size=[256]), [10])["x"].shape == (10, 3)


def test_source_is_a_key_like_any_other():
    assert BatchedDict(source={"x": ones(2)}, batch_size=[2]) == {"source": {"x": ones(2)}}
