"""MLflowWriter against a server that fails or hangs. A fake client replaces MLflow, which is optional."""

import pickle
import signal
import sys
import threading
import time
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from detectron2.utils.events import EventStorage

from align_det import get_config
from align_det.engine.launch import StopRequest, handle_stop_signals
from align_det.hooks import MLflowWriter, mlflow_writer
from tests.helpers import get_error_message


class FakeMlflowError(Exception):
    def get_http_status_code(self):
        return self.args[0]


class FakeClient:
    """Every request waits for `is_responsive`, and then raises the next of `status_codes`, if there is one."""

    def __init__(self):
        self.is_responsive, self.status_codes = threading.Event(), []
        self.is_responsive.set()
        self.runs, self.metrics, self.params, self.status = [], [], {}, None

    def handle_request(self):
        assert threading.current_thread().daemon  # so it is not the training thread, and does not block exit
        self.is_responsive.wait()
        if self.status_codes:
            raise FakeMlflowError(self.status_codes.pop(0))

    def get_experiment_by_name(self, name):
        self.handle_request()
        return SimpleNamespace(experiment_id="1")

    def create_run(self, experiment_id, tags, run_name):
        self.handle_request()
        run = SimpleNamespace(info=SimpleNamespace(run_id="new"), data=SimpleNamespace(params=self.params, tags=tags))
        self.runs.append(run)
        return run

    def search_runs(self, experiment_ids, filter_string):
        return [run for run in self.runs if run.data.tags["align_det.run_token"] in filter_string]

    def update_run(self, run_id, status):
        self.handle_request()

    def log_batch(self, run_id, synchronous, metrics=(), params=()):
        self.handle_request()
        assert len(metrics) <= 1000
        self.metrics += [(iteration, value) for _, value, _, iteration in metrics]
        self.params |= dict(params)

    def log_artifact(self, run_id, file):
        raise PermissionError(file)

    def set_terminated(self, run_id, status):
        self.handle_request()
        self.status = status


@pytest.fixture
def client(monkeypatch):
    client = FakeClient()
    entities = SimpleNamespace(Metric=lambda *row: row, Param=lambda *row: row)
    mlflow = SimpleNamespace(__spec__=ModuleSpec("mlflow", None), MlflowClient=lambda uri: client, entities=entities)
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)
    monkeypatch.setitem(sys.modules, "mlflow.exceptions", SimpleNamespace(MlflowException=FakeMlflowError))
    monkeypatch.setattr(mlflow_writer, "RETRY_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(mlflow_writer, "logger", Mock())
    yield client
    client.is_responsive.set()
    for thread in threading.enumerate():
        if thread.name == "MLflowUploader":
            thread.join(10)


@pytest.fixture
def writer(client, tmp_path):
    cfg = get_config("demo")
    cfg.train.output_dir, cfg.train.recipe, cfg.train.writers = str(tmp_path), "demo", []
    writer = MLflowWriter()
    writer.trainer = SimpleNamespace(cfg=cfg, storage=EventStorage(), has_stopped_early=False, iter=1, max_iter=1)
    return writer


@pytest.fixture
def short_start_timeout(monkeypatch):
    monkeypatch.setattr(mlflow_writer, "START_TIMEOUT_SECONDS", 0.1)


def write_metrics(writer, count):
    """Return the (iteration, value) pairs that the server should receive."""
    storage, first = writer.trainer.storage, writer.trainer.storage.iter
    for _ in range(count):
        storage.put_scalar("total_loss", storage.iter / 2, smoothing_hint=False)
        writer.write()
        storage.step()
    return [(iteration, iteration / 2) for iteration in range(first, first + count)]


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_write_server_hangs_then_recovers_uploads_every_metric(writer, client):
    writer.before_train()
    client.is_responsive.clear()
    expected = write_metrics(writer, 2500)
    client.is_responsive.set()
    writer.after_train()
    assert client.metrics == expected


@pytest.mark.parametrize("status_code", [503, 429, 401])
def test_write_server_fails_then_recovers_uploads_every_metric(status_code, writer, client):
    writer.before_train()
    wait_until(lambda: client.params)
    client.status_codes += [status_code] * 3
    expected = write_metrics(writer, 5)
    writer.after_train()
    assert client.metrics == expected


def test_write_invalid_batch_does_not_block_later_metrics(writer, client):
    writer.before_train()
    wait_until(lambda: client.params)
    client.status_codes.append(400)
    write_metrics(writer, 1)
    wait_until(lambda: not client.status_codes)
    expected = write_metrics(writer, 2)
    writer.after_train()
    assert client.metrics == expected


def test_before_train_server_hangs_creates_run_later(writer, client, short_start_timeout):
    client.is_responsive.clear()
    writer.before_train()
    expected = write_metrics(writer, 3)
    client.is_responsive.set()
    writer.after_train()
    assert client.metrics == expected
    assert client.params["train.output_dir"] == writer.trainer.cfg.train.output_dir


@pytest.mark.parametrize("status_code", [400, 401])
def test_before_train_settings_rejected_raises_user_error(status_code, writer, client):
    client.status_codes += [status_code] * 1000
    assert "MLflow cannot start a run" in get_error_message(writer.before_train)


@pytest.mark.parametrize(("status_code", "expected_id"), [(503, "stored"), (404, "new")])
def test_resume_creates_run_only_if_server_lacks_it(status_code, expected_id, writer, client):
    writer.load_state_dict({"run_id": "stored"})
    client.status_codes.append(status_code)
    writer.before_train()
    writer.after_train()
    assert writer.run_id == expected_id


def test_resume_checkpoint_saved_before_run_creation_continues_run(writer, client, short_start_timeout):
    client.is_responsive.clear()
    writer.before_train()
    state = writer.state_dict()
    client.is_responsive.set()
    writer.after_train()
    writer.load_state_dict(state)
    writer.before_train()
    writer.after_train()
    assert state["run_id"] is None
    assert len(client.runs) == 1


def test_after_train_server_hangs_times_out_and_keeps_run_id(writer, client, short_start_timeout):
    writer.load_state_dict({"run_id": "stored"})
    writer.finish_timeout = 0.1
    client.is_responsive.clear()
    writer.before_train()
    writer.after_train()
    assert "its run is incomplete" in mlflow_writer.logger.warning.call_args.args[0]
    writer.trainer = None
    assert pickle.loads(pickle.dumps(writer)).state_dict()["run_id"] == "stored"


def test_after_train_first_sigint_ends_wait_and_reaches_trainer(writer, client):
    writer.before_train()
    client.is_responsive.clear()
    writer.finish_timeout, request = float("inf"), StopRequest()

    def interrupt_wait(trainer_handler):
        wait_until(lambda: signal.getsignal(signal.SIGINT) is not trainer_handler)
        signal.raise_signal(signal.SIGINT)

    with handle_stop_signals(request.handle_signal):
        threading.Thread(target=interrupt_wait, args=[signal.getsignal(signal.SIGINT)]).start()
        writer.after_train()
    assert request.get_pending_signal() == signal.SIGINT


def test_after_train_artifact_store_unwritable_still_sets_status(writer, client, tmp_path):
    (tmp_path / "config.yaml").touch()
    writer.before_train()
    writer.after_train()
    assert client.status == "FINISHED"


def test_state_key_matches_stored_checkpoints():
    assert vars(MLflowWriter)["state_key"] == "MLflowWriter"
