"""Write the demo's dataset into the given directory."""

import sys
from pathlib import Path

from align_det.data.datasets.digits import write_digit_scenes

if __name__ == "__main__":
    write_digit_scenes(Path(sys.argv[1]))
