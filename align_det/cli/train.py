"""The parsers of the commands that take a config: `train` and `compare`."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path

import align_det
from align_det.errors import UserError

_CONFIG_HELP = (
    "a config file, or a shipped one's name (default: finetune/best, with the model of a run that is given as "
    "train.init_checkpoint)"
)
_COMPARE_EPILOG = """A CONFIG may carry overrides of its own, as in "finetune/tood_R18 model.head.num_convs=2".
A lone KEY=VALUE applies to all. Without --epochs, all use the first config's epochs. Rerun to resume."""


def run_train(parser: ArgumentParser, argv: Sequence[str]) -> None:
    """Train a detector, or evaluate one."""
    parser.epilog = f"example: {parser.prog} --data my_set --output runs/a"
    add = parser.add_argument
    add("--config-file", dest="config", metavar="CONFIG", help=_CONFIG_HELP)
    add("--output", dest="output_dir", type=_parse_path, metavar="DIR", help="for the run (default: output/CONFIG)")
    add("--resume", action="store_true", help="continue the run in --output, if there is one")
    add("--eval-only", action="store_true", help="evaluate train.init_checkpoint, or the run in --output")
    add("--teacher", type=_parse_path, metavar="RUN", help="a trained run, which generates pseudo-labels for this one")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="any setting, such as optimizer.lr=0.02")
    _add_shorthands(parser, unlabeled_help="unlabeled images; makes any config semi-supervised")
    add = parser.add_argument_group("distributed training").add_argument
    add("--num-gpus", type=int, metavar="N", help="per machine; with --device cpu, CPU processes")
    add("--num-machines", type=int, metavar="N")
    add("--machine-rank", type=int, metavar="RANK", help="this machine's rank, from 0")
    add("--dist-url", metavar="URL", help="tcp://RANK0_HOST:PORT, required if --num-machines is above 1")
    options = vars(parser.parse_intermixed_args(argv))
    if "config" not in options and "data" not in options:
        parser.error("give your dataset as --data PATH, or a paper's recipe as --config-file CONFIG")

    command = align_det.evaluate_config if options.pop("eval_only", False) else align_det.train
    command(options.pop("config", None), **options)


def run_compare(parser: ArgumentParser, argv: Sequence[str]) -> None:
    """Train several configs on your data under one budget, and compare them in one table."""
    parser.epilog = _COMPARE_EPILOG
    add = parser.add_argument
    add("configs", nargs="+", metavar="CONFIG", help="a config file, or the name of a shipped config")
    add("--seeds", type=int, metavar="N", help="runs per config, each with another seed (default: 1)")
    add("--output", type=Path, metavar="DIR", help="(default: output/comparison)")
    add("--num-gpus", type=int, metavar="N", help="for each run")
    _add_shorthands(parser, unlabeled_help="unlabeled images, for the configs that have a teacher")
    options = vars(parser.parse_intermixed_args(argv))
    positionals = options.pop("configs")
    overrides = [text for text in positionals if re.match(r"[\w.\[\]]+=", text) and not Path(text).is_file()]
    configs = [text for text in dict.fromkeys(positionals) if text not in overrides]
    if "data" not in options or not configs:
        parser.error("give --data DATA, and at least one CONFIG")

    if failures := align_det.compare(configs, overrides=overrides, **options).failures:
        raise UserError(f"{len(failures)} of the runs failed, and are not in the table. The warnings above say why.")


def _add_shorthands(parser: ArgumentParser, *, unlabeled_help: str) -> None:
    add = parser.add_argument_group("shorthands for overrides").add_argument
    data_help = "a COCO, VOC, YOLO, Labelme, CVAT or CrowdHuman dataset; several are merged by class name"
    add("--data", action="append", type=_parse_path, metavar="PATH", help=data_help)
    add("--background", action="append", metavar="DIR", help="a dataset directory of images without objects")
    add("--unlabeled", action="append", type=_parse_path, metavar="DIR", help=unlabeled_help)
    add("--epochs", type=float, help="the number of epochs; the learning rate schedule scales with it")
    add("--minutes", type=float, metavar="N", help="instead of --epochs: a time budget, which sets train.max_iter")
    add("--batch-size", type=int, metavar="N", help="the total over all ranks; the learning rate scales with it")
    add("--image-size", type=int, metavar="PIXELS", help="the images' short side")
    add("--precision", choices=["auto", "fp32", "bf16", "fp16"], help="auto is the fastest on this hardware")
    add("--device", help="auto, cpu, cuda or cuda:N")


def _parse_path(text: str) -> str:
    if not text:  # typically an unset shell variable; it would resolve to the working directory
        raise ArgumentTypeError("the path is empty")
    return text
