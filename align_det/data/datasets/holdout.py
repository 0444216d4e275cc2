"""The validation holdout for datasets without a validation split, and its held_out.txt format."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from os.path import commonprefix
from pathlib import Path

from align_det.data.checks.duplicates import find_roboflow_sources
from align_det.data.checks.problems import Problem
from align_det.data.datasets.split import Record, Split

HOLDOUT_FRACTION = 0.2
_MISSING_IMAGES_REPAIR = "Missing holdout images"
_HEADING_PREFIX = "# "


def serialize_holdout(val: Split) -> list[str]:
    """Return the lines of held_out.txt. For a merged split, each source's files follow a "# SOURCE" heading."""
    splits = val.source_splits
    if not splits:
        return [record["file_name"] for record in val.records if val.is_held_out]
    if not any(split.is_held_out for split in splits.values()):
        return []
    return [line for source, split in splits.items() for line in (_HEADING_PREFIX + source, *serialize_holdout(split))]


def parse_holdout(lines: Sequence[str], sources: Sequence[str]) -> dict[str, list[str]]:
    """Map each source that has a holdout to its files. A source that has moved is matched by its index."""
    sections: dict[str | None, list[str]] = {}
    heading = None  # a run on one dataset writes no heading
    for line in lines:
        if line.startswith(_HEADING_PREFIX):
            heading = line.removeprefix(_HEADING_PREFIX)
            sections[heading] = []
        else:
            sections.setdefault(heading, []).append(line)
    if None in sections:
        owners = [source for source in sources if Path(sections[None][0]).is_relative_to(source)]
        return {(owners or sources)[0]: sections[None]}
    holdouts = {source: sections[source] for source in sources if source in sections}
    for source, saved_source in zip(sources, sections, strict=False):
        if source not in holdouts and saved_source not in holdouts:
            holdouts[source] = sections[saved_source]
    return {source: files for source, files in holdouts.items() if files}


def apply_holdout(split: Split, name: str, saved_files: Sequence[str] | None = None) -> Split:
    """Return the "train" or "val" subset of `split`. `saved_files` fixes the holdout to that of an existing run."""
    holdout = _select_holdout(split.records) if saved_files is None else _relocate_holdout(split.records, saved_files)
    if saved_files is None and not holdout:
        cause = "has too few distinct images for a validation holdout. Label more images."
        split = split.with_problems([Problem(split.origin, cause)])
    elif saved_files is not None and len(holdout) < len(saved_files):
        cause = f"has only {len(holdout)} of the {len(saved_files)} images in the run's held_out.txt."
        problem = Problem(split.origin, cause, _MISSING_IMAGES_REPAIR, count=len(saved_files) - len(holdout))
        if not holdout:
            problem = Problem(split.origin, f"{cause} Restore them, or delete that file to select a new holdout.")
        split = split.with_problems([problem])

    records = [record for record in split.records if (record["file_name"] in holdout) == (name == "val")]
    if name == "train":
        return replace(split, records=records)
    # The training subset reports the repairs. Only the one that changes the metrics is repeated here.
    problems = [problem for problem in split.problems if problem.is_fatal or problem.repair == _MISSING_IMAGES_REPAIR]
    return replace(split, origin=f"{split.origin} (held out)", records=records, problems=problems, is_held_out=True)


def _select_holdout(records: list[Record]) -> set[str]:
    """Select files by a hash of their names, which is machine-independent. Roboflow augmentations stay together."""
    files = [record["file_name"] for record in records]
    sources, groups = find_roboflow_sources(files), defaultdict(list)
    for file in files:
        groups[sources.get(file, file)].append(file)
    keys = sorted(groups, key=lambda key: sha256(Path(key).name.encode(errors="surrogatepass")).digest())
    holdout: set[str] = set()
    for key in keys[:-1]:
        if len(holdout) >= max(1, round(HOLDOUT_FRACTION * len(files))):
            break
        holdout.update(groups[key])
    return holdout


def _relocate_holdout(records: list[Record], saved_files: Sequence[str]) -> set[str]:
    """Match `saved_files` by their paths relative to their common directory, since the dataset may have moved."""
    paths = [Path(file).absolute().parts for file in saved_files]
    old_root = commonprefix([parts[:-1] for parts in paths])
    relative_paths = {parts[len(old_root) :] for parts in paths}
    lengths = {len(parts) for parts in relative_paths}
    matches = defaultdict(set)  # candidate for the new root -> files
    for record in records:
        parts = Path(record["file_name"]).absolute().parts
        for length in lengths:
            if parts[-length:] in relative_paths:
                matches[parts[:-length]].add(record["file_name"])

    def score_root(root: tuple[str, ...]) -> tuple[int, ...]:  # several directories may contain the same names
        common_suffix = commonprefix([list(reversed(root)), list(reversed(old_root))])
        return len(common_suffix), -len(root), len(matches[root])

    return matches[max(matches, key=score_root)] if matches else set()
