"""`python -m benchmarks [NAME...]` prints a Markdown table for each benchmark."""

import os
import subprocess
import sys
from importlib import import_module

from benchmarks.harness import TABLE_HEADER

NAMES = (
    "book",
    "recipes",
    "photos",
    "engine",
    "loading",
    "reading",
    "sweeping",
    "web",
    "untuned",
    "limits",
)

# Let OpenBLAS select its fastest kernel for the baselines.
for variable in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
    os.environ.pop(variable, None)

if len(sys.argv) == 2:
    print(f"\n## {sys.argv[1]}\n\n{TABLE_HEADER}", flush=True)
    for measurement in import_module(f"benchmarks.{sys.argv[1]}").run_benchmarks():
        print(measurement, flush=True)
else:
    for name in sys.argv[1:] or NAMES:
        subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)
