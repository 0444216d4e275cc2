"""Dataset discovery, splits and holdout."""
