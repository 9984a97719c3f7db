"""The benchmark's reader, on made-up rows of sources that it has never seen."""

import csv
import sys

import pytest

from jobs.benchmarks import published, runs, sources

SHAPE = {"layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336, "vocab": 128256}
COMMON = {"source": "new", "gpu": "NVIDIA H100 80GB HBM3", "gpu_mem_gb": "", "n_gpus": 8, "tp": 8, "pp": 1}
ROWS = {
    "training": SHAPE | {"micro_batch_seqs": 2, "micro_batches": 4, "seq_len": 4096, "step_time_s": ""},
    "generation": SHAPE | {"batch_seqs": 16, "prompt_len": 128, "gen_len": 128, "latency_s": ""},
    "rlhf": {f"{role}_{key}": value for role in ("actor", "critic") for key, value in SHAPE.items()}
    | {"batch_seqs": 16, "prompt_len": 128, "gen_len": 128, "step_time_s": ""},
    "grpo": SHAPE
    | {
        "batch_seqs": 16,
        "mean_gen_len": 64,
        "implied_mean_total_len": 192,
        "max_seq_len": 512,
        "step_time_s": "",
    }
    | {"gen_tp": 2, "train_tp": 4},
}


@pytest.mark.parametrize("table", ROWS)
def test_rows_without_measurements_get_predictions(table, tmp_path, monkeypatch, capsys):
    rows = [COMMON | ROWS[table] | {"gpu": gpu} for gpu in (COMMON["gpu"], "a100_sxm4", "TPU v4")]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    monkeypatch.setattr(
        sys, "argv", ["", str(tmp_path / "in.csv"), "--predictions", str(tmp_path / "out.csv")]
    )
    published.main()
    h100, a100, other = published.read(tmp_path / "out.csv")
    fixed = sources.STEP_SECONDS * (table == "grpo")
    assert 0.3 < float(h100["predicted_s"]) - fixed < float(a100["predicted_s"]) - fixed < 5
    assert 1.8 < float(h100["predicted_mem_gib"]) < 80
    assert other["predicted_s"] == "" and "TPU v4" in capsys.readouterr().err


def test_a_row_of_no_known_kind_is_not_priced_as_training():
    with pytest.raises(KeyError, match="seq_len"):
        runs.predict({key: str(value) for key, value in (COMMON | SHAPE).items()})
