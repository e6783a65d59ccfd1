"""Run a function on several real gloo ranks."""

import os
import pickle
import socket
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def run_ranks(fn, world_size, *args, timeout=120):
    """Call ``fn(rank, world_size, *args)`` in one new process per rank, and return the results in rank order.

    ``fn`` is a module-level function. The ranks share a default gloo group over loopback and inherit the caller's
    warning filters. If any fails, the others are stopped and an AssertionError carries the tracebacks, earliest
    first. After ``timeout`` seconds all are stopped and TimeoutError is raised.
    """
    context = mp.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        common = (world_size, fn, args, folder, list(warnings.filters))
        processes = [context.Process(target=_main, args=(rank, *common)) for rank in range(world_size)]
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            while None in (codes := [p.exitcode for p in processes]) and not any(codes):
                running = [p.sentinel for p, code in zip(processes, codes) if code is None]
                if not wait(running, max(0, deadline - time.monotonic())):
                    break
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        reports = [path.read_text() for path in sorted(folder.glob("*.error"))]
        if reports or any(codes):
            raise AssertionError("\n".join([f"the ranks' exit codes were {codes}", *reports]))
        if None in codes:
            raise TimeoutError(f"the ranks' exit codes were {codes} after {timeout} s")
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world_size)]


def _main(rank, world_size, fn, args, folder, filters):
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        torch.set_num_threads(1)
        torch.manual_seed(0)
        store = dist.FileStore(str(folder / "store"), world_size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(minutes=10))
        warnings.resetwarnings()
        warnings.filters.extend(filters)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(fn(rank, world_size, *args)))
        # A rank that leaves early would close connections that the others still read from.
        store.set(f"done {rank}", "")
        store.wait([f"done {other}" for other in range(world_size)], timedelta(minutes=10))
        dist.destroy_process_group()
    except BaseException:
        (folder / f"{time.time_ns()}-{rank}.error").write_text(f"Rank {rank}:\n{traceback.format_exc()}")
        # Interpreter shutdown can hang on a collective that is still pending.
        os._exit(1)
