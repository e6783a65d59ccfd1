"""One GRPO-style step on a small Hugging Face model, with a forward and backward pass that never sees padding.

Each prompt is answered several times. An answer that scores above the others of its group is made more likely.

    python examples/grpo_step.py [model]
"""

import sys

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import keyedbatch as kb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = {"What is 7 + 5?": "12", "Name the largest planet of the solar system, in one word.": "Jupiter"}
SETTINGS = {"group": 4, "max_prompt": 40, "max_response": 16, "temperature": 0.9}


def read_prompts(tokenizer) -> kb.BatchedDict:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    return kb.BatchedDict(
        prompt=kb.Ragged(ids),
        messages=kb.Column(chats),
        answer=list(QUESTIONS.values()),
        settings=kb.Constant(SETTINGS),
    )


def make_groups(prompts: kb.BatchedDict) -> kb.BatchedDict:
    """A row for each answer to come. A long prompt keeps its end."""
    settings = prompts["settings"].value
    b = prompts.repeat_interleave(settings["group"], 0)
    b["prompt"] = b["prompt"][:, -settings["max_prompt"] :]
    return b


def respond(model, b: kb.BatchedDict, end: int) -> kb.Ragged:
    """Sample up to and including the token `end`. Only `generate` needs a rectangle."""
    settings = b["settings"].value
    left = b.padded({"prompt": end}, masks={"prompt": "mask"}, side="left")
    sampled = model.generate(
        left["prompt"],
        attention_mask=left["mask"],
        do_sample=True,
        top_k=0,
        temperature=settings["temperature"],
        max_new_tokens=settings["max_response"],
        eos_token_id=end,
        pad_token_id=end,
    )[:, left["prompt"].shape[1] :]
    ends = sampled.eq(end).long()
    return kb.Ragged.from_padded(sampled, ends.cumsum(1) - ends == 0)


def score(tokenizer, b: kb.BatchedDict) -> torch.Tensor:
    """1 for the right answer, less a little for each token."""
    texts = tokenizer.batch_decode(b["response"].tolist(), skip_special_tokens=True)
    right = torch.tensor([answer in text for answer, text in zip(b["answer"], texts)])
    return right.float() - 0.01 * b["response"].lengths[0]


def advantages(b: kb.BatchedDict) -> torch.Tensor:
    rewards = b["reward"].view(-1, b["settings"].value["group"])
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()


def micro_batches(b: kb.BatchedDict, budget: int) -> list[kb.BatchedDict]:
    """Consecutive rows of at most `budget` tokens in all. A longer row goes alone."""
    sizes, room = [], 0
    for length in (b["prompt"].lengths[0] + b["response"].lengths[0]).tolist():
        if length > room:
            sizes.append(0)
            room = budget
        sizes[-1] += 1
        room -= length
    return list(b.split(sizes))


def log_probs(model, b: kb.BatchedDict) -> kb.Ragged:
    """The log-probability of each token of the responses."""
    prompt, response = b["prompt"], b["response"]
    tokens = torch.cat([prompt, response], 1)
    # Without a mask or a cache, transformers starts a new sequence wherever the positions start again.
    output = model(tokens.values[None], position_ids=tokens.positions().values[None], use_cache=False)
    # Each token is predicted one position earlier.
    logits = tokens.with_values(output.logits[0]).narrow(1, prompt.lengths[0] - 1, response.lengths[0])
    logits = logits / b["settings"].value["temperature"]
    return -response.with_values(F.cross_entropy(logits.values, response.values, reduction="none"))


def accumulate_gradients(model, b: kb.BatchedDict, budget: int) -> float:
    """Run the backward pass of the mean loss over all rows, and return that loss."""
    total = 0.0
    for part in micro_batches(b, budget):
        loss = -(log_probs(model, part) * part["advantage"][:, None]).mean(1).sum() / b.batch_size[0]
        loss.backward()
        total += loss.item()
    return total


def main(name: str = MODEL, budget: int = 160) -> tuple[float, float]:
    """Take one step, and return the loss before and after it."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    b = make_groups(read_prompts(tokenizer))
    b["response"] = respond(model, b, tokenizer.eos_token_id)
    b["reward"] = score(tokenizer, b)
    b["advantage"] = advantages(b)
    print(b)

    before = accumulate_gradients(model, b, budget)
    optimizer.step()
    with torch.no_grad():
        after = -(log_probs(model, b) * b["advantage"][:, None]).mean(1).mean().item()
    print(f"loss {before:.4f} before the step, and {after:.4f} after it")
    return before, after


if __name__ == "__main__":
    main(*sys.argv[1:2])
