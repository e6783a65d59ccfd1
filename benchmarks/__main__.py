import argparse
import importlib
import platform
import warnings

import torch

SUITES = [
    "jobs",
    "container",
    "sharing",
    "uneven",
    "values",
    "along",
    "models",
    "storage",
    "buffer",
    "ranks",
    "sweep",
    "growth",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time keyedbatch beside its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all), or gpu")
    suites = parser.parse_args().suites or SUITES
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"Python {platform.python_version()}, torch {torch.__version__}, one thread; times are µs per call")
    for suite in suites:
        torch.manual_seed(0)
        importlib.import_module(f"benchmarks.{suite}").main()
