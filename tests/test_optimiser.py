import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cfx_dist.training.muon import MOMENTUM, MuonAdamW, orthogonalised


@given(rows=st.integers(1, 12), extra=st.integers(4, 30), tall=st.booleans(), size=st.sampled_from([1e-6, 1, 1e4]))
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_their_values(rows, extra, tall, size):
    matrices = size * torch.randn(3, rows, rows + extra, generator=torch.Generator().manual_seed(rows))
    matrices = matrices.mT if tall else matrices
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalised(matrices) @ right.mT
    assert (inner - torch.eye(rows)).abs().max() < 0.35


def test_matrices_move_as_under_torchs_muon_and_the_rest_as_under_adamw():
    torch.manual_seed(0)
    ours = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
    start = ours.weight.detach().clone()
    flat, bias = nn.Parameter(start.flatten(1).clone()), copy.deepcopy(ours.bias)
    optimisers = [
        MuonAdamW(list(ours.parameters()), [ours.weight], torch.float32),
        torch.optim.Muon([flat], 1e-3, weight_decay=0, momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([bias], betas=(0.9, 0.99), weight_decay=0),
    ]
    for _ in range(3):
        ours.weight.grad, ours.bias.grad = torch.randn_like(ours.weight), torch.randn(8)
        flat.grad, bias.grad = ours.weight.grad.flatten(1).clone(), ours.bias.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    moved, expected = (ours.weight - start).flatten(1), flat - start.flatten(1)
    assert (moved - expected).norm() < 0.05 * expected.norm()  # torch's runs in bf16
    assert ours.bias.tolist() == pytest.approx(bias.tolist(), abs=1e-6)


def test_a_step_that_overflowed_in_fp16_changes_nothing():
    layer, scaler = nn.Linear(3, 3), torch.amp.GradScaler("cpu")
    before, optimiser = (
        layer.weight.detach().clone(),
        MuonAdamW(list(layer.parameters()), [layer.weight], torch.float32),
    )
    scaler.scale(layer(torch.full((3,), torch.inf)).sum()).backward()
    scaler.step(optimiser)
    assert layer.weight.equal(before)
