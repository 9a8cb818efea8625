"""The steps after a layer that multiplies flattened rows, as transformers' `Conv1D` does."""

import pytest
import torch
from tests.torch.helpers import OPTIONS, Mlp, assert_served, epilogues, optimize, tokens
from torch.utils.checkpoint import checkpoint

from warptune.torch import MissWarning
from warptune_runtime.torch.frontends.backend import compiled_choices

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")


def layer(self, rows):
    return torch.addmm(self.up.bias, rows, self.up.weight)


def viewed(self, x):
    return layer(self, x.view(-1, 8)).view(torch.Size([*x.shape[:-1], 8]))


def with_residual(self, x):
    return x + self.drop(viewed(self, x))


def with_both(self, x):
    return (viewed(self, x) + x).relu()


def broadcast_over_the_batch(self, x):
    return viewed(self, x) + x[:1]


def broadcast_over_columns(self, x):
    return viewed(self, x) + x[..., :1]


def broadcast_to_more_rows(self, x):
    return viewed(self, x[:1]) + x


def with_a_transposed_residual(self, x):
    return x.transpose(0, 1).contiguous().transpose(0, 1) + viewed(self, x)


def of_a_transposed_input(self, x):
    return layer(self, x.transpose(0, 1).reshape(-1, 8)).view(3, 2, 8).relu()


def view_is_read_again(self, x):
    return (out := viewed(self, x)) + x, out


def product_is_read_again(self, x):
    return (out := layer(self, x.view(-1, 8))).view(x.shape) + x, out


def other_leading_axes(self, x):
    return layer(self, x.view(-1, 8)).view(3, 2, 8) + x[0, :2][None]


def other_last_axis(self, x):
    return layer(self, x.view(-1, 8)).view(2, 6, 4) + x.view(2, 6, 4)


def input_has_another_last_axis(self, x):
    return layer(self, x.view(2, 6, 4).view(-1, 8)).view(2, 3, 8) + x


def permuted(self, x):
    return layer(self, x[:, :2].reshape(-1, 8)).view(2, 2, 8).transpose(0, 1) + x[:, :2]


def viewed_as_another_dtype(self, x):
    return self.up(x.view(x.shape)).view(torch.bfloat16).relu()


def input_changes_after_its_copy(self, x):
    rows = (x := x.transpose(0, 1)).reshape(-1, 8)
    x.neg_()
    return layer(self, rows).view(x.shape) + x


def input_changes_before_the_sum(self, x):
    out = viewed(self, x)
    return out + x.neg_()


def input_is_transposed_in_place(self, x):
    rows = (x := x[:, :2] * 2).view(-1, 8)
    return layer(self, rows).view(2, 2, 8).relu(), x.transpose_(0, 1)


def flattened_outside_a_checkpoint(self, x):
    return checkpoint(lambda rows: layer(self, rows).view(2, 3, 8).relu(), x.view(-1, 8), use_reentrant=False)


def compiled(model, **settings):
    return torch.compile(model, backend="warptune", options=OPTIONS, fullgraph=True, **settings)


def forward_steps(model):
    workloads = [each.kernel.workload for each in compiled_choices(model)]
    return {"+".join(each.steps) for each in workloads if "bias" in each.steps}


@pytest.mark.parametrize(
    ("body", "steps"),
    [
        (with_residual, "bias+residual"),
        (with_both, "bias+residual+relu"),
        (broadcast_over_the_batch, "bias+residual"),
        (with_a_transposed_residual, "bias+residual"),
        (of_a_transposed_input, "bias+relu"),
        (broadcast_over_columns, "bias"),
        (broadcast_to_more_rows, "bias"),
        (view_is_read_again, "bias"),
        (product_is_read_again, "bias"),
        (other_leading_axes, "bias"),
        (other_last_axis, "bias"),
        (input_has_another_last_axis, "bias"),
        (permuted, "bias"),
        (viewed_as_another_dtype, "bias"),
        (input_changes_after_its_copy, "bias"),
        (input_changes_before_the_sum, "bias"),
        (input_is_transposed_in_place, "bias"),
        (flattened_outside_a_checkpoint, "bias"),
    ],
)
def test_only_a_view_that_restores_the_inputs_axes_is_passed(body, steps, without_inductor):
    model, x = Mlp(body), tokens()
    own = x.clone()
    ours, theirs = (compiled(model)(own), own), (model(x), x)
    tolerance = 0.2 if body is viewed_as_another_dtype else 0.01
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=tolerance, check_stride=True)
    assert forward_steps(model) == {steps}


def test_one_graph_adds_the_residual_at_every_size(without_inductor):
    model = Mlp(with_residual)
    fast = compiled(model, dynamic=True)
    fast(tokens())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_served(fast, model, tokens(4, 5))
    assert forward_steps(model) == {"bias+residual"}


def test_gradients_reach_the_input_from_before_its_view(without_inductor):
    model, x, dy = Mlp(with_both), tokens().requires_grad_(), tokens()
    with torch.enable_grad():
        ours, theirs = (
            torch.autograd.grad(each(x), [x, *model.up.parameters()], dy) for each in (compiled(model), model)
        )
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0.01)
    assert forward_steps(model) == {"bias+residual+relu"}


def test_optimize_fuses_past_the_view_too():
    model = Mlp(with_both)
    fast = optimize(model, tokens())
    assert "bias+residual+relu" in epilogues(fast).values()
    for x in (tokens(), tokens(4, 5), tokens(1, 1), tokens(7)):
        assert_served(fast, model, x)
    with pytest.warns(MissWarning):
        torch.testing.assert_close(fast(x := tokens(9, 5)), model(x))
