"""GRPO: repeat prompts, truncate them, join responses, cut by a token budget, pack, and weigh log-probabilities."""

import torch
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence

import keyedbatch as kb
from benchmarks.jobs.job import HAND, OURS, Job

GROUP, VOCABULARY = 8, 256


def sizes_within(lengths, budget):
    sizes, room = [], 0
    for length in lengths:
        if length > room:
            sizes.append(0)
            room = budget
        sizes[-1] += 1
        room -= length
    return sizes


def jagged(rows):
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


def job(name, prompts, longest, budget):
    """Each contender starts with the prompts and the responses in its own form, and returns the sum of the losses."""
    keep, count = longest // 2, prompts * GROUP
    questions = [torch.randint(VOCABULARY, (n,)) for n in torch.randint(2, longest, (prompts,)).tolist()]
    responses = [torch.randint(VOCABULARY, (n,)) for n in torch.randint(1, longest, (count,)).tolist()]
    ids, advantage = [f"q{number}" for number in range(prompts)], torch.randn(count)
    start, ragged_responses = kb.BatchedDict(prompt=kb.Ragged(questions), id=ids), kb.Ragged(responses)

    def ours(model):
        b = start.repeat_interleave(GROUP, 0)
        prompt = b.pop("prompt")[:, -keep:]
        b["tokens"] = torch.cat([prompt, ragged_responses], 1)
        b.update(start=prompt.lengths[0], length=ragged_responses.lengths[0], advantage=advantage)
        total = 0
        for part in b.split(sizes_within(b["tokens"].lengths[0].tolist(), budget)):
            tokens = part["tokens"]
            scores = model(tokens=tokens.values, positions=tokens.positions().values, id=list(part["id"]))
            scores = tokens.with_values(scores).narrow(1, part["start"], part["length"])
            total += (scores.mean(1) * part["advantage"]).sum()
        return total

    def with_mask(rows, side):
        padded = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
        return padded, padded >= 0

    # Strings ride beside a tensordict as row numbers, which is much faster than in it.
    left, left_mask = with_mask(questions, "left")
    right, right_mask = with_mask(responses, "right")
    padded_start = TensorDict(prompt=left, mask=left_mask, row=torch.arange(prompts), batch_size=[prompts])

    def with_padding(model):
        td = padded_start.repeat_interleave(GROUP, dim=0)
        tokens, mask = torch.cat([td["prompt"][:, -keep:], right], 1), torch.cat([td["mask"][:, -keep:], right_mask], 1)
        td = td.select("row").update({"tokens": tokens, "mask": mask, "advantage": advantage})
        width, total = tokens.shape[1] - right.shape[1], 0
        for part in td.split(sizes_within(mask.sum(1).tolist(), budget)):
            real = part["mask"]
            packed = {"tokens": part["tokens"][real], "positions": (real.cumsum(1) - 1)[real]}
            scores = model(**packed, id=[ids[row] for row in part["row"].tolist()])
            scores = torch.zeros(real.shape).masked_scatter(real, scores)[:, width:]
            total += (scores.sum(1) / real[:, width:].sum(1) * part["advantage"]).sum()
        return total

    def on_rows(model, prompt_rows, response_rows):
        prompt_rows = [row[-keep:] for row in prompt_rows for _ in range(GROUP)]
        lengths = [p.shape[0] + r.shape[0] for p, r in zip(prompt_rows, response_rows)]
        first, total, steps = 0, 0, torch.arange(max(lengths))
        for size in sizes_within(lengths, budget):
            rows = range(first, first + size)
            pieces = [piece for row in rows for piece in (prompt_rows[row], response_rows[row])]
            positions = torch.cat([steps[: lengths[row]] for row in rows])
            scores = model(tokens=torch.cat(pieces), positions=positions, id=[ids[row // GROUP] for row in rows])
            means = torch.stack([run.mean() for run in scores.split([piece.shape[0] for piece in pieces])[1::2]])
            total += (means * advantage[first : first + size]).sum()
            first += size
        return total

    # Jagged tensors cannot be repeated, cut or joined along their rows, so their users unbind them.
    jagged_prompts = TensorDict(prompt=jagged(questions), batch_size=[prompts])
    jagged_responses = TensorDict(response=jagged(responses), batch_size=[count])
    table, head = torch.nn.Embedding(VOCABULARY, 32), torch.nn.Linear(32, VOCABULARY)

    @torch.no_grad()
    def log_probs(tokens, **_):
        return -torch.nn.functional.cross_entropy(head(table(tokens.roll(1))), tokens, reduction="none")

    contenders = {
        OURS: ours,
        "tensordict, padded": with_padding,
        "tensordict, jagged": lambda model: on_rows(
            model, jagged_prompts["prompt"].unbind(), jagged_responses["response"].unbind()
        ),
        HAND: lambda model: on_rows(model, questions, responses),
    }
    return Job(name, contenders, log_probs, no_model=lambda tokens, **_: tokens / VOCABULARY)


def jobs():
    yield job("GRPO, 2,048 short rows", prompts=256, longest=128, budget=16_384)
    yield job("GRPO, 256 long rows", prompts=32, longest=4096, budget=32_768)
