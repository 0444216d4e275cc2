"""Apply config rules to stub inputs."""

from types import SimpleNamespace

from align_det.config import resolve

SCHEDULE_RULES = (resolve.derive_unlabeled_batch_size, resolve.derive_max_iter_from_epochs, resolve.scale_to_batch_size)


def apply_rules(settings, *rules, **inputs):
    resolve.resolve_config(settings.cfg, resolve.RuleInputs(overridden=settings.overridden, **inputs), rules)


def resolve_schedule(settings, steps_per_epoch):
    apply_rules(settings, *SCHEDULE_RULES, loader=SimpleNamespace(iters_per_epoch=steps_per_epoch))
