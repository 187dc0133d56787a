"""Models for the deployment tests. One lets a test hold a site in the middle of a chosen round."""

import os
import time
from pathlib import Path

from torch import nn

from nucfl.runs.checkpoint import load_checkpoint


class Hold(nn.Module):
    """Waits while the file $HOLD names the round that the server in ./run is playing."""

    def forward(self, rows):
        hold = Path(os.environ.get("HOLD", "absent"))
        if self.training and hold.exists():
            playing = load_checkpoint(Path("run/checkpoint/server.safetensors")).round + 1
            if (hold / str(playing)).exists():
                hold.with_suffix(f".{playing}").touch()
                while (hold / str(playing)).exists():
                    time.sleep(0.02)
        return rows


def small(shape, classes):
    return nn.Sequential(Hold(), nn.Linear(shape[0], 16), nn.ReLU(), nn.Linear(16, classes))


def twelve_megabytes(shape, classes):
    layers = nn.Linear(shape[0], 1730), nn.ReLU(), nn.Linear(1730, 1730), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(1730, classes))
