"""Generates text with a language model whose linear layers run on tuned kernels.

    pip install ".[transformers]"
    python examples/generate.py "Tensor cores are"

The first run tunes, and later ones take the kernels from the database.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import warptune.torch

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("prompts", nargs="+")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
parser.add_argument("--trials", type=int, help="for each workload; 0 predicts without measuring")
parser.add_argument("--min-speedup", type=float, default=1.0, help="0 runs our kernels even where slower")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
prompts = tokenizer(options.prompts, padding=True, return_tensors="pt").to(device)

# Every size is served. These two, a prefill and a step of decoding, get the full search.
examples = [prompts.input_ids, prompts.input_ids[:, -1:]]
warptune.torch.optimize(model, examples, trials=options.trials, min_speedup=options.min_speedup)

tokens = model.generate(**prompts, max_new_tokens=options.tokens, pad_token_id=tokenizer.pad_token_id)
print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n")
print(model.warptune_report.coverage())
