import inspect
import json

import pytest

from hil.cli.app import main
from hil.studies.execution.backends import run_in_process


@pytest.fixture(scope="session")
def short_run():
    """Overrides for 1 s of treatment on a sinusoid, with the true position held for a frame."""
    return {
        "duration_s": 1,
        "learning": {"duration_s": 2.5, "budget_ms": 300},
        "breathing": {"kind": "sinusoid", "amplitude_mm": 5, "period_s": 2},
        "scanner.matrix": [32, 32],
        "estimator.kind": "truth",
        "predictor.kind": "hold",
    }


@pytest.fixture
def mock_runs(monkeypatch):
    """Replace each run of a study with `workers=0` by `get_outcome(data, seed)`; list the jobs."""

    def install_mock(get_outcome):
        jobs = []

        def execute_job(job):
            jobs.append(job)
            return get_outcome(job.variant.data, job.seed)

        backends = inspect.getmodule(run_in_process)
        monkeypatch.setattr(backends, "execute_job", execute_job)
        monkeypatch.setattr(backends, "collect_garbage", lambda: None)
        return jobs

    return install_mock


@pytest.fixture
def run_command(tmp_path, capsys):
    """Run a study command in this process; return its exit code, stdout and stderr."""

    def run_command(*arguments, overrides=None):
        flags = [f"--set={key}={json.dumps(value)}" for key, value in (overrides or {}).items()]
        exit_code = main([*map(str, arguments), *flags, "--workers=0", f"--out={tmp_path / 'out'}"])
        return exit_code, *capsys.readouterr()

    return run_command
