import os
import subprocess
import sys
from threading import get_ident

import numba
import pytest

from hil_drivers.core.jit import compile_kernel, map_in_threads


@pytest.mark.parametrize("threads", [1, 2, 64])
@pytest.mark.parametrize("count", [1, 3, 32])
def test_parallel_map_preserves_order(monkeypatch, threads, count):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads)
    assert map_in_threads(pow, range(count), [2] * count) == [i * i for i in range(count)]


def test_parallel_map_with_one_thread_runs_in_caller(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 1)
    assert map_in_threads(lambda _: get_ident(), range(4)) == [get_ident()] * 4


def test_parallel_map_propagates_worker_exception(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    with pytest.raises(ZeroDivisionError):
        map_in_threads(divmod, [1, 1], [1, 0])


def run_kernel_script(directory, addend, prelude=""):
    """Run a kernel that returns `addend` in a new process. Return its result and its cache hits."""
    script = directory / "script.py"
    source = (
        f"from {compile_kernel.__module__} import {compile_kernel.__name__} as compile_kernel\n"
        f"@compile_kernel\ndef add(x): return x + {addend}\n"
        "import sys; exec(sys.argv[1])\nprint(add(0), len(add.stats.cache_hits))"
    )
    if not script.exists() or script.read_text() != source:  # a rewrite invalidates the cache
        script.write_text(source)
    home = str(directory / "home")
    environment = os.environ | {"HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""}
    output = subprocess.check_output(
        [sys.executable, "-B", script, prelude], env=environment, timeout=300
    )
    return tuple(map(int, output.split()))


def test_kernel_runs_without_a_writable_cache_directory(tmp_path):
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()  # unlike permission bits, a regular file stops root too
    assert run_kernel_script(tmp_path, 1) == (1, 0)


def test_kernel_runs_on_a_full_disk_and_leaves_no_stale_cache(tmp_path):
    pytest.importorskip("resource")
    # The limit admits numba's index file, but not the compiled code.
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
    assert run_kernel_script(tmp_path, 1) == (1, 0)
    assert run_kernel_script(tmp_path, 22, limit_file_size) == (22, 0)
    script_results = [run_kernel_script(tmp_path, 22) for _ in range(2)]
    assert script_results == [(22, 0), (22, 1)]
