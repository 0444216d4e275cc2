#!/usr/bin/env python
"""Train a detector, or evaluate one. The same program as `align-det train`."""

import sys

from align_det.cli import run_command, train

if __name__ == "__main__":
    run_command(train.run_train, sys.argv[1:], "train_net.py")
