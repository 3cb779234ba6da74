"""Whether fine-tuning helped: the starting and the final weights on the same held-out windows."""

import numpy as np
import torch
from lightning import LightningDataModule

from tdoanet.evaluation.intervals import FEWEST_GROUPS, Bootstrap, widest_groups
from tdoanet.networks import Network, PositionNetwork
from tdoanet.networks.base import NEAR, like_weights
from tdoanet.networks.contract import evaluating
from tdoanet.networks.positions import SPEED
from tdoanet.networks.posterior import MISS
from tdoanet.training.module import at_level
from tdoanet.training.stream import StreamDataModule


@torch.no_grad()
def verdict(start: Network, final: Network, data: LightningDataModule) -> str | None:
    """Two sentences, or None for a network whose assessment counts no misses."""
    device, misses = like_weights(final).device, list[torch.Tensor]()
    start.to(device)
    for batch in data.test_dataloader():
        with evaluating(start), evaluating(final):
            both = [one.assess(at_level(one, [part.to(device) for part in batch])).metrics for one in (start, final)]
        if "miss" not in both[0]:
            return None
        misses.append(torch.stack([metrics["miss"] for metrics in both]))
    before, after = torch.cat(misses, 1).cpu().numpy()
    kinds = data.groups("test") if isinstance(data, StreamDataModule) else []
    kinds = [kind for kind in kinds if len(kind) == len(before)]
    bootstrap = Bootstrap(widest_groups(*kinds, np.arange(len(before))))
    change = bootstrap.share(after).minus(bootstrap.share(before))
    low, high = change.interval
    what = (
        f"positions off by over {MISS:g} m"
        if isinstance(final, PositionNetwork)
        else f"delays off by over {NEAR * SPEED:g} m of path"
    )
    figures = (
        f"On {len(before)} held-out windows, {what}: {before.mean():.1%} with the starting weights and "
        f"{after.mean():.1%} with the final ones, a change of {100 * change.value:+.1f} points "
        f"(95%: {100 * low:+.1f} to {100 * high:+.1f})."
    )
    if kinds and (held := len(set(kinds[-1]))) < FEWEST_GROUPS:
        figures += f" They come from only {held} of the takes, so the interval says nothing of others."
    if high < 0:
        return f"{figures}\nFine-tuning helped."
    outcome = "made it worse" if low > 0 else "did not help measurably"
    return f"{figures}\nFine-tuning {outcome}. Keep the starting weights, or train on more data."
