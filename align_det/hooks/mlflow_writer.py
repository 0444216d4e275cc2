"""An MLflow event writer. Requests run on a background thread, since a single one can block for minutes."""

import json
import logging
import re
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils.events import EventWriter

from align_det.checkpoint import RunDirectory
from align_det.config import to_primitive_config
from align_det.engine.launch import handle_stop_signals
from align_det.errors import UserError, get_first_line

logger = logging.getLogger(__name__)

START_TIMEOUT_SECONDS = 10.0
RETRY_DELAY_SECONDS = 5.0
_INTERRUPTED_TIMEOUT_SECONDS = 5.0
_TOKEN_TAG = "align_det.run_token"
_POLL_SECONDS = 0.05
_MAX_BATCH_SIZE, _MAX_KEY_LENGTH, _MAX_VALUE_LENGTH = 1000, 250, 6000  # MLflow's limits for one request

MetricRow = tuple[str, float, int, int]  # key, value, timestamp in milliseconds, iteration


class MLflowWriter(EventWriter, HookBase):
    """Log the config, the metrics and the final artifacts to one MLflow run, which a resumed run continues.

    The writer has its own client, so MLflow's active run and global settings are unaffected. `write` never blocks.

    Args:
        experiment: the experiment's name. It is created if it does not exist.
        tracking_uri: defaults to MLflow's own, such as MLFLOW_TRACKING_URI.
        run_name: defaults to the name of the run directory.
        tags: the tags of a new MLflow run.
        log_checkpoint: whether to upload model_best.pth too.
        finish_timeout: the maximum wait for pending uploads at the end of training, in seconds.
    """

    state_key = "MLflowWriter"

    def __init__(
        self,
        experiment: str = "align_det",
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
        log_checkpoint: bool = False,
        finish_timeout: float = 60.0,
    ) -> None:
        if find_spec("mlflow") is None:
            raise UserError("MLflowWriter requires the mlflow package: pip install mlflow")
        if not (isinstance(finish_timeout, int | float) and finish_timeout >= 0):
            raise UserError(f"MLflowWriter's finish_timeout is {finish_timeout!r}. Give a number of seconds >= 0.")
        self.experiment, self.tracking_uri, self.run_name = experiment, tracking_uri, run_name
        self.tags, self.log_checkpoint = dict(tags or {}), log_checkpoint
        self.finish_timeout = finish_timeout
        self._uploader: MLflowUploader | None = None  # only during training, since a thread cannot be pickled
        self._finished_id: str | None = None
        self._run_token: str | None = None
        self._resumed_state: dict[str, Any] = {}

    @property
    def run_id(self) -> str | None:
        """The MLflow run's ID, or None until the server has created the run."""
        return self._uploader.run_id if self._uploader else self._finished_id

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id, "run_token": self._run_token}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resumed_state = state

    def before_train(self) -> None:
        self._run_directory, self._last_written_iter = RunDirectory(Path(self.trainer.cfg.train.output_dir)), -1
        state, self._resumed_state = self._resumed_state, {}
        self._run_token = state.get("run_token") or uuid.uuid4().hex
        uploader = MLflowUploader(
            self.tracking_uri,
            self.experiment,
            state.get("run_id"),
            run_token=self._run_token,
            run_name=self.run_name or self._run_directory.path.resolve().name,
            tags=self.tags,
            params=self._get_params(),
        )
        uploader.start()
        self._uploader = uploader

    def write(self) -> None:
        assert self._uploader is not None
        storage, now = self.trainer.storage, round(1000 * time.time())
        latest = storage.latest_with_smoothing_hint().items()
        rows = [(_escape_key(name), float(value), now, i) for name, (value, i) in latest if i > self._last_written_iter]
        self._last_written_iter = storage.iter
        self._uploader.put_metrics(rows)

    def after_train(self) -> None:
        assert self._uploader is not None
        files = [self._run_directory.config_file, self._run_directory.path / "detections.jpg"]
        if self.log_checkpoint:
            files.append(self._run_directory.best_checkpoint)
        status = self._get_run_status()
        timeout = min(self.finish_timeout, _INTERRUPTED_TIMEOUT_SECONDS) if status == "KILLED" else self.finish_timeout
        try:
            self._uploader.finish(list(filter(Path.is_file, files)), status, timeout)
        finally:
            self._finished_id, self._uploader = self.run_id, None

    def _get_run_status(self) -> str:
        if self.trainer.has_stopped_early or self.trainer.iter >= self.trainer.max_iter:
            return "FINISHED"
        return "KILLED" if isinstance(sys.exception(), KeyboardInterrupt) else "FAILED"

    def _get_params(self) -> dict[str, str]:
        settings = to_primitive_config(self.trainer.cfg, resolve=True)
        del settings["train"]["recipe"], settings["train"]["writers"]  # a tracking URI may contain a password
        params = flatten_results_dict(settings).items()
        return {_escape_key(key.replace("/", ".")): str(value)[:_MAX_VALUE_LENGTH] for key, value in params}


class _UploadCanceledError(Exception):
    """Raised in the upload thread once the training process has stopped waiting for it."""


class _MetricQueue:
    """A thread-safe FIFO queue in a temporary file, so that memory does not grow during a server outage."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock, self._read_offset = threading.Lock(), 0

    def put_rows(self, rows: Sequence[MetricRow]) -> None:
        with self._lock:
            if not self._file.closed:
                self._file.seek(0, 2)
                self._file.writelines(json.dumps(row).encode() + b"\n" for row in rows)
                self._file.flush()  # or a forked data loader worker could write the buffer a second time

    def pop_rows(self, max_count: int) -> list[MetricRow]:
        with self._lock:
            self._file.seek(self._read_offset)
            lines = list(islice(self._file, max_count))
            self._read_offset = self._file.tell()
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        with self._lock:
            self._file.close()


class MLflowUploader:
    """Upload one run: its parameters, then its metrics in order, then its artifacts and its status.

    The thread is a daemon, so a request that hangs does not block the process's exit.

    Args:
        tracking_uri: None uses MLflow's default.
        experiment: the experiment's name.
        run_id: the run to continue. None creates one from `run_name`, `tags` and `params`.
        run_token: a unique value that tags the run. It finds a run whose ID never reached the caller, because the
            response was lost or the checkpoint was saved before it arrived.
    """

    def __init__(
        self,
        tracking_uri: str | None,
        experiment: str,
        run_id: str | None,
        *,
        run_token: str,
        run_name: str,
        tags: Mapping[str, str],
        params: Mapping[str, str],
    ) -> None:
        import mlflow  # on the calling thread, so that no data loader worker is forked during the import

        self._mlflow: Any = mlflow
        self.tracking_uri, self.experiment, self.run_id = tracking_uri, experiment, run_id
        self.run_token, self.run_name, self.tags, self.params = run_token, run_name, tags, params
        self._queue = _MetricQueue()
        self._artifacts: Sequence[Path] = ()
        self._status: str | None = None  # set when training ends
        self._last_error: Exception | None = None
        self._is_run_open = False
        self._has_work, self._is_canceled = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._upload_run, name="MLflowUploader", daemon=True)

    def start(self) -> None:
        """Start the thread, and wait up to START_TIMEOUT_SECONDS for the server to accept or reject the settings."""
        self._thread.start()
        _wait_until(lambda: self._is_run_open or self._last_error is not None, START_TIMEOUT_SECONDS)
        if self._is_run_open:
            return
        if (error := self._last_error) is None:
            logger.warning("MLflow has not responded yet. Training starts, and its metrics are queued.")
        elif _is_client_error(error):
            self._is_canceled.set()
            raise UserError(f"MLflow cannot start a run: {get_first_line(error)} Check MLflowWriter's settings.")

    def put_metrics(self, rows: Sequence[MetricRow]) -> None:
        try:
            self._queue.put_rows(rows)
        except OSError as error:
            logger.warning("Cannot queue metrics for MLflow in %s: %s", tempfile.gettempdir(), get_first_line(error))
        self._has_work.set()

    def finish(self, artifacts: Sequence[Path], status: str, timeout: float) -> None:
        """Wait up to `timeout` seconds for the queued metrics, the `artifacts` and the `status` to be uploaded."""
        self._artifacts, self._status = artifacts, status
        self._has_work.set()
        try:
            _wait_until(lambda: not self._thread.is_alive(), timeout)
        finally:
            self._is_canceled.set()
        if self._thread.is_alive():
            logger.warning(
                "Stopped waiting for MLflow (timeout: %g s), so its run is incomplete. metrics.json has every metric.",
                timeout,
            )

    def _upload_run(self) -> None:
        try:
            with suppress(_UploadCanceledError):
                needs_params = self._retry_request("start a run", self._open_run)
                if self._is_run_open:
                    logger.info("Logging to MLflow run %s in experiment %s.", self.run_id, self.experiment)
                    if needs_params:
                        params = [self._mlflow.entities.Param(*item) for item in self.params.items()]
                        self._log_batch("log the parameters", params=params)
                    self._upload_metrics()
                    self._upload_artifacts()
                    set_status = partial(self._client.set_terminated, self.run_id, self._status)
                    self._retry_request("set the run's status", set_status)
        finally:
            self._queue.close()

    def _open_run(self) -> bool:
        """Continue `run_id` if the server has it, or find or create the run. Return whether it lacks parameters."""
        self._client = self._mlflow.MlflowClient(self.tracking_uri)
        if self.run_id is not None:
            try:
                self._client.update_run(self.run_id, status="RUNNING")
            except Exception as error:
                if _get_status_code(error) not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):
                    raise
                logger.warning(
                    "Cannot continue MLflow run %s; starting another: %s", self.run_id, get_first_line(error)
                )
                self.run_id = None
        needs_params = False
        if self.run_id is None:
            run = self._find_or_create_run()
            self.run_id, needs_params = run.info.run_id, not run.data.params
        self._is_run_open = True
        return needs_params

    def _find_or_create_run(self) -> Any:
        experiment = self._client.get_experiment_by_name(self.experiment)
        experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(self.experiment)
        if runs := self._client.search_runs([experiment_id], f"tags.`{_TOKEN_TAG}` = '{self.run_token}'"):
            self._client.update_run(runs[0].info.run_id, status="RUNNING")
            return runs[0]
        tags = {**self.tags, _TOKEN_TAG: self.run_token}
        return self._client.create_run(experiment_id, tags=tags, run_name=self.run_name)

    def _upload_metrics(self) -> None:
        """Return once training has ended and the queue is empty."""
        has_training_ended = False
        while not has_training_ended:
            self._has_work.wait()
            self._has_work.clear()
            has_training_ended = self._status is not None  # read before the queue, or the last rows could be missed
            while rows := self._queue.pop_rows(_MAX_BATCH_SIZE):
                self._log_batch("log the metrics", metrics=[self._mlflow.entities.Metric(*row) for row in rows])

    def _upload_artifacts(self) -> None:
        """Try each file once, so that an unwritable artifact store does not keep the status from being set."""
        for file in self._artifacts:
            try:
                self._client.log_artifact(self.run_id, str(file))
            except Exception as error:
                logger.warning("MLflow cannot store %s: %s", file, get_first_line(error))

    def _log_batch(self, action: str, **entities: Sequence[Any]) -> None:
        self._retry_request(action, partial(self._client.log_batch, self.run_id, synchronous=True, **entities))

    def _retry_request(self, action: str, send_request: Callable[[], Any]) -> Any:
        """Return the result of the first successful call, or None if the server rejects the request as invalid."""
        has_warned = False
        while not self._is_canceled.is_set():
            try:
                return send_request()
            except Exception as error:  # MLflow's stores raise the errors of their database or storage library
                self._last_error = error
                if _get_status_code(error) == HTTPStatus.BAD_REQUEST:
                    logger.warning("MLflow refused to %s: %s", action, get_first_line(error))
                    return None
                if not has_warned:
                    logger.warning("MLflow failed to %s; retrying in the background: %s", action, get_first_line(error))
                    has_warned = True
            self._is_canceled.wait(RETRY_DELAY_SECONDS)
        raise _UploadCanceledError


def _get_status_code(error: Exception) -> int:
    """Return the HTTP status code that MLflow assigns to `error`, which it does for a local store too."""
    from mlflow.exceptions import MlflowException

    return error.get_http_status_code() if isinstance(error, MlflowException) else HTTPStatus.INTERNAL_SERVER_ERROR


def _is_client_error(error: Exception) -> bool:
    status_code = _get_status_code(error)
    return status_code < HTTPStatus.INTERNAL_SERVER_ERROR and status_code != HTTPStatus.TOO_MANY_REQUESTS


def _wait_until(condition: Callable[[], bool], timeout: float) -> None:
    """Wait up to `timeout` seconds. SIGINT or SIGTERM ends the wait, and then reaches its previous handler."""
    deadline = time.monotonic() + timeout
    signums: list[int] = []
    with handle_stop_signals(signums.append):
        while not (condition() or signums) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    for signum in signums:
        signal.raise_signal(signum)


def _escape_key(name: str) -> str:
    """Replace characters that MLflow rejects or parses as a path with their code points. Class names may have any."""
    task, slash, rest = name.partition("/")
    parts = [re.sub(r"[^\w.\- ]|^\.|[. ]$", lambda match: f"_{ord(match[0]):x}_", part) for part in (task, rest)]
    return slash.join(parts)[:_MAX_KEY_LENGTH]
