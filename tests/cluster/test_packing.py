from pathlib import Path

from rollmill.cluster import packing
from rollmill.store.folder import open_folder
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from tests.support.counter import write_sweep


def test_code_and_data_travel_but_not_keys_runs_or_bulk(tmp_path, model, monkeypatch):
    monkeypatch.setenv("KEY", key := "sk-0123456789abcdef")
    monkeypatch.setattr(packing, "BESIDE_BYTES", 10_000)
    sweep = write_sweep(tmp_path, model, endpoint={"api_key_env": "KEY"})
    travel = {"lib/helper.py": "", "data/shop.sqlite": "rows"}
    stay = {".env": "", "id.pem": "", "keys.yaml": key, "runs/a/run.json": "", "env/pyvenv.cfg": "", "env/x.py": ""}
    for name, text in (travel | stay | {"dump.jsonl": "x" * 20_000}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    files = packing.bundle_of(make_plan(load_sweep(str(sweep), {})), remote=True).files
    assert {str(Path(file).relative_to(tmp_path)) for file in files} == {"counter.py", "sweep.yaml", *travel}


def test_a_run_in_a_jobs_upload_moves_to_the_home_directory(tmp_path, monkeypatch):
    (upload := tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(upload)
    assert open_folder("runs/a").root == tmp_path / "home/runs/a"
    assert open_folder(tmp_path / "b").root == tmp_path / "b"
