import copy

import torch

from tdoanet.training.muon import MuonAdamW, orthogonalize


def test_orthogonalizing_keeps_the_singular_vectors():
    matrix = torch.randn(40, 12, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize(matrix) @ right.T
    torch.testing.assert_close(core, core.diagonal().diag(), atol=1e-4, rtol=0)
    assert (core.diagonal() - 1).abs().max() < 0.35


def test_it_fits_a_linear_map_and_resumes_from_its_state():
    generator = torch.Generator().manual_seed(0)
    inputs, truth = torch.randn(64, 10, generator=generator), torch.randn(10, 10, generator=generator) / 3

    def fit(layer, optimizer, steps):
        def closure():
            optimizer.zero_grad()
            loss = (layer(inputs) - inputs @ truth - 1).square().mean()
            loss.backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(steps)]

    layer = torch.nn.Linear(10, 10)
    optimizer = MuonAdamW(layer.parameters(), lr=0.02, weight_decay=0.0)
    first = fit(layer, optimizer, 5)[0]
    twin = copy.deepcopy(layer)
    resumed = MuonAdamW(twin.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    losses = fit(layer, optimizer, 200)
    assert losses == fit(twin, resumed, 200)
    assert losses[-1] < first / 200
