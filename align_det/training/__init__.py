"""Assembly of a training run: datasets, validation, resume and hooks."""
