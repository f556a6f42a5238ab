from types import SimpleNamespace

from runkit import metrics_log
from runkit.manifest import Manifest
from runkit.metrics_log import MetricsLog


def test_metrics_log_counts_time_once_when_a_run_goes_back_or_resumes(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(metrics_log.time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(MetricsLog, "_add_to_tensorboard", lambda _, rows: logged.extend(rows))
    logged, manifest = [], Manifest(tmp_path)
    for _ in range(2):
        (log := MetricsLog(manifest)).resume(list(logged))
        clock.now += 100
        log.append(1, {})
        log.resume(list(logged))
        clock.now += 10
        log.append(2, {})
    assert [row["seconds"] for row in logged] == [100, 110, 210, 220]
