#!/usr/bin/env bash
# Tune a matmul with a dynamic m, export it, and call it from C++ and (if it is installed) PyTorch.
# Arguments go to `warptune tune`, such as: --trials 4
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m warptune tune matmul --m 1..512 --n 1024 --k 1024 --dtype int8 --out "$work/bundle" "$@"
"$python" -m warptune standalone "$work/bundle" --out "$work"

ffi=$("$python" -c 'from importlib import util; print(util.find_spec("tvm_ffi").submodule_search_locations[0])')
bytes=$("$python" -c 'import json, sys; print(json.load(sys.stdin)["workspace_bytes"])' <"$work/kernel.json")
compiler=g++
if [ -f "$work/kernel.cu" ]; then compiler=$(command -v nvcc || echo "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"); fi
"$compiler" -std=c++17 -O2 "$here/cpp_caller.cc" -I"$ffi/include" -L"$ffi/lib" -ltvm_ffi -o "$work/caller"
LD_LIBRARY_PATH="$ffi/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" "$work/caller" "$work/kernel.so" "$bytes"

if "$python" -c 'from importlib import util; raise SystemExit(not util.find_spec("torch"))'; then
  "$python" "$here/pytorch_caller.py" "$work/kernel.so"
fi
