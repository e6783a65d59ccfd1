import pytest
import torch
from hypothesis import HealthCheck, settings

import keyedbatch as kb

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1500, derandomize=False)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _names_and_seed(doctest_namespace, request):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace["folder"] = request.getfixturevalue("tmp_path")
    doctest_namespace.update(torch=torch, kb=kb, BatchedDict=kb.BatchedDict)
    torch.manual_seed(0)
