"""The GRPO example, against the same step on padded tensors."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig

import keyedbatch as kb
from examples import grpo_step

SETTINGS = {"group": 3, "max_prompt": 6, "max_response": 5, "temperature": 0.7}
PROMPTS = [[3, 1, 4, 1, 5, 7, 2, 6, 5], [2, 7], [1, 6, 1, 7]]
END = 0


def small_model(attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=8, initializer_range=0.3, **sizes)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def rollout(model):
    chats = kb.Column([[{"role": "user", "content": str(ids)}] for ids in PROMPTS])
    b = grpo_step.make_groups(kb.BatchedDict(prompt=kb.Ragged(PROMPTS), messages=chats, settings=kb.Constant(SETTINGS)))
    b["response"] = grpo_step.respond(model, b, END)
    b["reward"] = torch.rand(9)
    b["advantage"] = grpo_step.advantages(b)
    return b


def padded_loss(model, responses, rewards):
    prompts = [ids[-6:] for ids in PROMPTS for _ in range(3)]
    pairs = list(zip(prompts, responses))
    ids = pad_sequence([torch.tensor(p + r) for p, r in pairs], batch_first=True)
    role = pad_sequence([torch.tensor([1] * len(p) + [2] * len(r)) for p, r in pairs], batch_first=True)
    logits = model(ids, attention_mask=role > 0).logits[:, :-1] / 0.7
    chosen, scored = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0], role[:, 1:] == 2
    advantage = torch.cat([(group - group.mean()) / (group.std() + 1e-4) for group in rewards.split(3)])
    return -(advantage * (chosen * scored).sum(1) / scored.sum(1)).mean()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("budget", [1, 24, 1000])
def test_loss_and_gradients_equal_the_padded_version_s(attention, budget):
    model = small_model(attention)
    b = rollout(model)
    expected = padded_loss(model, b["response"].tolist(), b["reward"])
    gradients = torch.autograd.grad(expected, list(model.parameters()))
    assert grpo_step.accumulate_gradients(model, b, budget) == pytest.approx(expected.item(), abs=1e-6)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(gradients))


def test_responses_are_uneven_and_stop_at_their_end_token():
    responses = rollout(small_model("sdpa"))["response"].tolist()
    assert len({len(ids) for ids in responses}) > 1
    assert all(END not in ids[:-1] and (ids[-1] == END or len(ids) == 5) for ids in responses)


def test_micro_batches_keep_the_budget_and_carry_messages_and_settings():
    b = rollout(small_model("sdpa"))
    parts = grpo_step.micro_batches(b, 24)
    assert 1 < len(parts) < 9 and torch.cat(parts) == b
    assert all(len(part["prompt"].values) + len(part["response"].values) <= 24 for part in parts)
    assert (parts[-1]["messages"][-1][0]["content"], parts[-1]["settings"].value) == (str(PROMPTS[-1]), SETTINGS)


def test_a_step_on_a_pretrained_model_lowers_the_loss():
    before, after = grpo_step.main()
    assert after < before
