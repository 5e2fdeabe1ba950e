"""Other engines to compare with. `scripts/install-peers` puts them in `FOLDER`."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = Path(os.environ.get("PEERS", ROOT / ".peers")).absolute()
