"""User hooks and writers, and the built-in ones of `align_det.hooks`."""

import math
import signal
from unittest.mock import Mock

import numpy as np
import pytest
from detectron2.config import LazyCall as L
from detectron2.engine import HookBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, JSONWriter
from omegaconf import DictConfig

import align_det
from align_det.cli import main
from align_det.hooks import EarlyStopping, MLflowWriter, ValidationLoss
from align_det.training import setup as trainer_setup
from align_det.training.user_hooks import UserHookManager
from align_det.training.validator import Validator
from tests.training.runs import METHODS, build_method_args, build_train_kwargs, load_run_checkpoint, read_metrics


class CountingHook(HookBase):
    def __init__(self, stop_at=None, interrupt_at=None):
        self.num_iters, self.stop_at, self.interrupt_at, self.evaluated = 0, stop_at, interrupt_at, []

    def before_step(self):
        if self.trainer.iter + 1 == self.interrupt_at:
            signal.raise_signal(signal.SIGTERM)

    def after_step(self):
        self.num_iters += 1
        self.trainer.storage.put_scalar("num_iters", self.num_iters, smoothing_hint=False)
        if self.trainer.storage.latest().get("bbox/AP", (0, None))[1] == self.trainer.iter:
            self.evaluated.append(self.num_iters)
        if self.num_iters == self.stop_at:
            self.trainer.stop("enough")

    def state_dict(self):
        return {"num_iters": self.num_iters}

    def load_state_dict(self, state):
        self.num_iters = state["num_iters"]


class ClosingWriter(EventWriter):
    is_closed = False

    def write(self):
        pass

    def close(self):
        self.is_closed = True


def test_trainer_stop_from_hook_finalizes_resumable_run(digits, tmp_path):
    cfg, hook, writer = align_det.get_config("demo"), CountingHook(stop_at=5), ClosingWriter()
    cfg.train.hooks = [hook, L(hooks.IterationTimer)()]
    cfg.train.writers = [L(JSONWriter)(json_file="${train.output_dir}/mine.json")]
    run = align_det.train(**build_train_kwargs(digits, tmp_path / "a") | {"config": cfg}, writers=[writer])
    assert run.steps == 5
    assert run.stop_reason == "enough"
    assert hook.evaluated == [3]
    assert writer.is_closed
    assert load_run_checkpoint(run.output_dir)["iteration"] == 5
    assert {"bbox/AP", "total_loss", "num_iters"} <= run.history[-1].keys()
    assert (tmp_path / "a/mine.json").read_text() == (tmp_path / "a/metrics.json").read_text()
    assert (tmp_path / "a/report.html").is_file()

    run = align_det.train(**build_train_kwargs(digits, tmp_path / "a"), hooks=[CountingHook()], resume=True)
    assert run.steps == 6
    assert run.stop_reason is None
    assert [line["num_iters"] for line in run.history] == [1, 2, 3, 4, 5, 6]


def test_failing_hook_with_unloadable_state_closes_writers_and_omits_state(digits, tmp_path):
    class FailingHook(HookBase):
        def after_step(self):
            assert self.trainer.iter < 2

        def state_dict(self):
            return {"values": np.zeros(2)}

    writer = ClosingWriter()
    with pytest.raises(AssertionError):
        align_det.train(**build_train_kwargs(digits, tmp_path), hooks=[FailingHook()], writers=[writer])
    assert writer.is_closed
    assert load_run_checkpoint(tmp_path, "model_0000002.pth")["training"]["hooks"] == {}
    assert "The state of FailingHook is not saved" in (tmp_path / "log.txt").read_text()


def test_early_stopping_resumed_run_keeps_evaluation_count(digits, tmp_path, monkeypatch):
    scores, evaluate = iter([10, 20, 15, 20.5, 30, 40]), Validator.__call__
    monkeypatch.setattr(Validator, "__call__", lambda *args: evaluate(*args) | {"bbox/AP": next(scores)})
    keywords = build_train_kwargs(digits, tmp_path, "train.eval_period=1") | {"resume": True}
    early_stopping = EarlyStopping(2, min_delta=1)
    with pytest.raises(KeyboardInterrupt):
        align_det.train(**keywords, hooks=[early_stopping, CountingHook(interrupt_at=4)])
    for _ in range(2):  # a stopped run stays stopped
        run = align_det.train(**keywords, hooks=[early_stopping])
        assert run.steps == 4
        assert run.metrics["bbox/AP"] == 20.5
        assert load_run_checkpoint(tmp_path)["iteration"] == 4
        assert run.stop_reason == "bbox/AP has not improved on 20 in 2 evaluations"
    assert align_det.train(**keywords, hooks=[EarlyStopping(3)]).steps == 6


def test_validation_loss_as_best_metric_leaves_weights_unchanged(digits, tmp_path):
    best = "train.best_metric=validation/total_loss"
    run = align_det.train(**build_train_kwargs(digits, tmp_path / "a", best), hooks=[ValidationLoss()])
    losses = [line["validation/total_loss"] for line in run.history if "bbox/AP" in line]
    assert len(set(losses)) == 2
    assert run.metrics["validation/total_loss"] == min(losses)
    terms = [value for name, value in run.metrics.items() if name.startswith("validation/loss")]
    assert sum(terms) == pytest.approx(min(losses))
    baseline = align_det.train(**build_train_kwargs(digits, tmp_path / "b"))
    weights = [load_run_checkpoint(x.output_dir)["model"] for x in (run, baseline)]
    assert all(weights[0][name].equal(weights[1][name]) for name in weights[0])


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_validation_loss_every_method_is_finite(method, digits, tmp_path):
    hook = "train.hooks=[{_target_: align_det.hooks.ValidationLoss}]"
    main(["train", *build_method_args(method, digits, tmp_path, "train.max_iter=2", hook)])
    assert 0 < read_metrics(tmp_path)[-1]["validation/total_loss"] < math.inf


@pytest.mark.parametrize(("hook", "is_replayed"), [(CountingHook(), False), (EarlyStopping(), True)])
def test_replay_requires_allows_replay_on_every_hook(hook, is_replayed, digits, tmp_path, monkeypatch):
    def build_trainer(*, graphs, **others):
        raise InterruptedError(graphs is not None)

    monkeypatch.setattr(trainer_setup, "build_graph_backend", lambda device: object())
    monkeypatch.setattr(trainer_setup, "Trainer", build_trainer)
    with pytest.raises(InterruptedError, match=str(is_replayed)):
        align_det.train(**build_train_kwargs(digits, tmp_path), hooks=[hook])


@pytest.mark.slow
def test_trainer_stop_on_one_rank_stops_all_ranks(digits, tmp_path):
    class StopOnRank1Hook(HookBase):  # not importable by the ranks, as in a notebook
        def after_step(self):
            if comm.get_rank() == 1:
                self.trainer.stop("rank 1")

    keywords = {"hooks": [StopOnRank1Hook(), ValidationLoss(2), EarlyStopping(1)], "writers": [ClosingWriter()]}
    run = align_det.train(**build_train_kwargs(digits, tmp_path), **keywords, num_gpus=2)
    assert run.steps == 1
    assert run.stop_reason == "rank 1"
    assert run.metrics["validation/total_loss"] > 0


def start_hooks(user_hooks, states):
    manager = UserHookManager(DictConfig({}), user_hooks, [])
    manager.build_hooks()
    manager.resumed_states = states
    manager.before_train()
    return manager


class RenamedCountingHook(CountingHook):
    state_key = "CountingHook"


def test_hook_state_renamed_class_with_state_key_is_restored():
    states = {"CountingHook": {"num_iters": 3}, "CountingHook 2": {"num_iters": 4}}
    assert start_hooks([RenamedCountingHook(), RenamedCountingHook()], states).state_dict() == states


def test_hook_state_subclass_without_state_key_uses_its_class_name():
    class Subclass(RenamedCountingHook):
        pass

    states = {"Subclass": {"num_iters": 3}, "CountingHook": {"num_iters": 4}}
    assert start_hooks([Subclass(), RenamedCountingHook()], states).state_dict() == states


def test_hook_state_without_matching_hook_logs_its_key(monkeypatch):
    monkeypatch.setattr("align_det.training.user_hooks.logger", logger := Mock())
    start_hooks([CountingHook()], {"CountingHook": {"num_iters": 1}, "Removed": {"num_iters": 3}})
    assert logger.warning.call_args.args[1] == ["Removed"]


def test_mlflow_writer_resumed_run_continues_same_run(digits, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    pytest.importorskip("alembic")  # for the SQLite store, which mlflow-skinny lacks
    monkeypatch.chdir(tmp_path)
    store, keywords = f"sqlite:///{tmp_path}/mlflow.db", build_train_kwargs(digits, tmp_path / "a") | {"resume": True}

    class SpecialKeysHook(HookBase):
        def after_step(self):
            self.trainer.storage.put_scalars(**{"bbox/AP-../a (b)": 1, "bbox/AP-../a [b]": 2})

    def train_with_writer(*extra_hooks):
        return align_det.train(
            **keywords, hooks=[SpecialKeysHook(), *extra_hooks], writers=[MLflowWriter(tracking_uri=store)]
        )

    def get_only_run():
        (mlflow_run,) = client.search_runs([client.get_experiment_by_name("align_det").experiment_id])
        return mlflow_run

    with pytest.raises(KeyboardInterrupt):
        train_with_writer(CountingHook(interrupt_at=3))
    client = mlflow.MlflowClient(store)
    assert get_only_run().info.status == "KILLED"
    run, logged = train_with_writer(), get_only_run()
    assert logged.info.status == "FINISHED"
    assert logged.info.run_name == "a"
    assert logged.data.params["train.max_iter"] == "6"
    for name in ("total_loss", "bbox/AP"):
        history = sorted((x.step, x.value) for x in client.get_metric_history(logged.info.run_id, name))
        assert history == [(line["iteration"], line[name]) for line in run.history if name in line]
    assert sorted(value for name, value in logged.data.metrics.items() if "_2f_" in name) == [1, 2]
    assert "config.yaml" in [file.path for file in client.list_artifacts(logged.info.run_id)]
    assert mlflow.active_run() is None
