"""The default: the most accurate recipe for this machine. docs/benchmarks.md has its ablations."""

from align_det.config.loading import choose_default_recipe, get_config

_cfg = get_config(choose_default_recipe())  # finetune/vit on a GPU, and finetune/hybrid on a CPU
model, dataloader, train = _cfg.model, _cfg.dataloader, _cfg.train
optimizer, lr_multiplier = _cfg.optimizer, _cfg.lr_multiplier
