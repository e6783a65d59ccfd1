"""All the data handling of five training jobs, beside their usual libraries and plain dicts by hand."""

from functools import partial

from benchmarks.harness import race, target
from benchmarks.jobs import fine_tuning, grpo, imitation, off_policy, recurrent_ppo
from benchmarks.jobs.job import HAND, OURS


def run(job):
    job.check()
    names, contenders = list(job.contenders), job.contenders.values()
    alone = dict(zip(names, race(*[partial(fn, job.no_model) for fn in contenders], rounds=7)))
    whole = dict(zip(names, race(*[partial(fn, job.model) for fn in contenders], rounds=3)))
    print(f"\n{job.name:<46}{'data, ms':>13}{'ratio':>13}{'with model':>13}{'ratio':>13}")
    for name in names:
        cells = [f"{times[name] / 1000:13.1f}{times[name] / times[OURS]:12.2f}x" for times in (alone, whole)]
        print(f"{name:<46}{''.join(cells)}")
    fastest = min(time for name, time in alone.items() if name not in (OURS, HAND))
    target("against the fastest peer", fastest / alone[OURS], at_least=2)
    target("against plain dicts by hand", alone[HAND] / alone[OURS], at_least=0.8)


def main():
    for module in off_policy, recurrent_ppo, imitation, grpo, fine_tuning:
        for job in module.jobs():
            run(job)
