"""Logging a run to MLflow."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from samplewise.errors import require
from samplewise.integrations.tracking import Ending, Line, Tracker

_TAG = "samplewise.id"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_METRICS_AT_ONCE = 1000  # the server's limit


class MLflow(Tracker):
    """Sends each line of the log to one MLflow run, which a resumed run continues.

    `experiment` and `tracking_uri` default to MLflow's own settings. The end of training waits up to `patience`
    seconds for the server.
    """

    service, id_file = "MLflow", "mlflow.id"

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
        patience: float = 30.0,
    ) -> None:
        super().__init__(patience)
        self._mlflow = require("mlflow", extra="mlflow")
        # The client's retries would draw from Python's global generator, in the middle of a seeded step.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._tracking_uri = tracking_uri or self._mlflow.get_tracking_uri()
        self._run_name, self._params, self._tags = run_name, dict(params or {}), dict(tags or {})
        # As in `mlflow.start_run`, the run that a launcher has named goes to the first who asks.
        self._named_run = os.environ.pop("MLFLOW_RUN_ID", None)
        self._client: Any = None
        self._present: set[tuple[str, int, str]] = set()
        self.run_id: str | None = None
        """MLflow's id of the run, once the server has answered."""

    def open(self, key: str, name: str, earlier: Sequence[Line]) -> None:
        client = self._client = self._mlflow.MlflowClient(self._tracking_uri)
        run = self._find_or_create(key, name)
        self.run_id = run.info.run_id
        client.update_run(self.run_id, status="RUNNING")
        params = {_allowed(name): str(value) for name, value in self._params.items()}
        for param, value in params.items():
            if param not in run.data.params:
                client.log_param(self.run_id, param, value)
            elif run.data.params[param] != value:  # MLflow lets no parameter change
                client.set_tag(self.run_id, f"changed.{param}", value)
        histories = (client.get_metric_history(self.run_id, metric) for metric in run.data.metrics)
        self._present = {_point(metric) for history in histories for metric in history}
        self.write(earlier)

    def write(self, lines: Sequence[Line]) -> None:
        metrics = [
            self._mlflow.entities.Metric(_allowed(name), value, int(1000 * line.time), line.clock["steps"])
            for line in lines
            for name, value in line.metrics.items()
        ]
        # The steps between the last checkpoint and a kill come a second time, with the same values.
        new = [metric for metric in metrics if _point(metric) not in self._present]
        for start in range(0, len(new), _METRICS_AT_ONCE):
            self._client.log_batch(self.run_id, new[start : start + _METRICS_AT_ONCE], synchronous=True)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self.run_id, _STATUS[ending])

    def _find_or_create(self, key: str, name: str) -> Any:
        client, tags = self._client, self._tags | {_TAG: key}
        if self._named_run:
            for tag, value in tags.items():
                client.set_tag(self._named_run, tag, value)
            return client.get_run(self._named_run)
        # MLflow chooses a run's id. A tag finds the run even if a kill fell before its answer.
        found = client.search_runs([experiment := self._experiment_id()], f"tags.`{_TAG}` = '{key}'")
        return found[0] if found else client.create_run(experiment, None, tags, self._run_name or name)

    def _experiment_id(self) -> str:
        if self._experiment is None:
            return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        known = self._client.get_experiment_by_name(self._experiment)
        return str(known.experiment_id if known else self._client.create_experiment(self._experiment))


def _point(metric: Any) -> tuple[str, int, str]:
    return metric.key, metric.step, repr(metric.value)  # as text, NaN equals itself


def _allowed(name: str) -> str:
    """Return a name that MLflow takes. One that it refuses would cost the whole request.

    >>> _allowed("validation/recall@5"), _allowed("train//../a")
    ('validation/recall_5', 'train/_/_/a')
    """
    parts = re.sub(r"[^/\w.\- ]", "_", name[:250]).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
