import copy

import torch

from tdoanet.training.muon import MuonAdamW


def test_matrices_step_as_under_muon_and_the_rest_as_under_adamw():
    ours = torch.nn.Linear(12, 40)
    theirs, inputs = copy.deepcopy(ours), torch.randn(64, 12, generator=torch.Generator().manual_seed(0))
    apart = [
        torch.optim.Muon([theirs.weight], lr=0.01, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs.bias], lr=0.01, weight_decay=0.1),
    ]
    for layer, optimizers in ((ours, [MuonAdamW(ours.parameters(), lr=0.01, weight_decay=0.1)]), (theirs, apart)):
        for _ in range(3):
            layer.zero_grad()
            layer(inputs).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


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
