"""Call a standalone int8 matmul from PyTorch, with apache-tvm-ffi and nothing else.

warptune tune matmul --m 1..512 --n 1024 --k 1024 --dtype int8 --out bundle
warptune standalone bundle --out build
python examples/pytorch_caller.py build/kernel.so
"""

import json
import sys
from pathlib import Path

import torch
import tvm_ffi

library = Path(sys.argv[1]).resolve()
about = json.loads(library.with_suffix(".json").read_text())
run = tvm_ffi.load_module(str(library))["run"]

device = "cpu" if about["record"]["arch"] == "cpu" else "cuda"
m, n, k = 260, 1024, 1024
a = torch.randint(-128, 128, (m, k), dtype=torch.int8, device=device)
b = torch.randint(-128, 128, (n, k), dtype=torch.int8, device=device)
out = torch.empty(m, n, dtype=torch.int32, device=device)
workspace = torch.empty(about["workspace_bytes"], dtype=torch.uint8, device=device)

run(a, b, out, workspace)  # on PyTorch's current stream

assert torch.equal(out.double(), a.double() @ b.double().T)
print(f"{m}x{n}x{k} on {device}: exact")
