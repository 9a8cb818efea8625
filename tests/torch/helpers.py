"""What the PyTorch tests share."""

import copy

import torch
import transformers
from tests.torch import networks
from torch import nn
from torch.nn import functional

import warptune
from warptune_runtime.torch.dispatch.report import difference

OPTIONS = {"trials": 0, "max_rows": 32, "max_batch": 4, "max_growth": 0, "min_speedup": 0, "quiet": True}
_PRODUCTS = {
    "aten::mm", "aten::addmm", "aten::mv", "aten::convolution", "aten::_grouped_mm",
    "aten::_addmm_activation", "aten::convolution_backward",
}  # fmt: skip


def twin_of(model):
    """A copy that shares the model's tensors, so that the model stays plain and can be the reference."""
    return copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})


def optimize(model, inputs, **options):
    return warptune.torch.optimize(twin_of(model), inputs, **OPTIONS | options)


def profiled(function, *args, **kwargs):
    """The result, and how many products PyTorch itself ran for it, by its own profiler."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(*args, **kwargs)
    return result, sum(event.name in _PRODUCTS and not _is_ours(event) for event in profile.events())


def _is_ours(event):
    """The profiler also records an op that the dispatcher passes to us."""
    return any(child.name == "aten::new_empty" for child in event.cpu_children)


def assert_served(fast, model, *args, **kwargs):
    """Our kernels ran every product, and agree with PyTorch. A repeated call takes a shorter path."""
    outs, left = profiled(lambda: [fast(*args, **kwargs) for _ in range(2)])
    assert left == 0 and difference(outs, [model(*args, **kwargs)] * 2) < 2e-2


def coverage(model):
    return model.warptune_report.coverage()


def epilogues(model):
    return {decision.name: "+".join(decision.workload.steps) for decision in model.warptune_report.swapped}


def tokens(*leading):
    return torch.randn(*(leading or (2, 3)), 8, dtype=torch.float16)


def moe_model(kind, dtype=torch.float16, **settings):
    sizes = {
        "vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
        "num_key_value_heads": 2, "intermediate_size": 16, "moe_intermediate_size": 16,
        "num_local_experts": 4, "num_experts_per_tok": 2, "pad_token_id": 0, "eos_token_id": 0,
    }  # fmt: skip
    latent = {
        "q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16,
        "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1,
    }  # fmt: skip
    sizes |= {"deepseek_v3": latent, "gpt_oss": {"head_dim": 16}}.get(kind, {})
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes | settings)
    )
    for name, weight in model.named_parameters():
        if "norm" not in name:
            weight.data.normal_(0, model.config.hidden_size**-0.5)
    return model.to(dtype).eval()


def routed(count, gain=1, hidden=32, top_k=2, dtype=torch.float16):
    """What the experts of `moe_model` take."""
    weights, ids = torch.rand(count, 4).topk(top_k)
    return (gain * torch.randn(count, hidden)).to(dtype), ids, weights.to(dtype)


def bottleneck(memory_format=torch.channels_last):
    model = networks.Bottleneck(4, 2, 2)
    model(torch.randn(8, 4, 6, 6) * 3 + 1)
    x = torch.randn(2, 4, 6, 6).to(torch.float16, memory_format=memory_format)
    return model.eval().to(torch.float16, memory_format=memory_format), x


class Mlp(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.up, self.down, self.body = nn.Linear(8, 8), nn.Linear(8, 8), body
        self.drop, self.gain = nn.Dropout(1.0), 1.0
        self.half().eval()

    def forward(self, x):
        if self.body:
            return self.body(self, x)
        return self.gain * (x + self.drop(self.down(functional.gelu(self.up(x), approximate="tanh"))))


def as_function(self, x):
    return functional.linear(x, weight=self.up.weight, bias=self.up.bias)


def as_addmm(self, x):
    return torch.addmm(self.up.bias, x.flatten(0, -2), self.up.weight)


def as_operator(self, x):
    return x @ self.up.weight + self.up.bias


def as_transpose(self, x):
    return x.matmul(self.up.weight.T.to(x.dtype))


def behind_a_branch(self, x):
    return self.down(x @ self.up.weight.t()) if x.dim() > 1 else None


SPELLINGS = [as_function, as_addmm, as_operator, as_transpose, behind_a_branch]
