"""Sends a run's metrics to MLflow's local store, mlflow.db. It needs `pip install mlflow-skinny`."""

import os
import re
import time

import coaching_jax


class MLflowWriter:
    """Writes to one MLflow run, which is named after the run directory. A run that resumes goes on in the same one."""

    def __init__(self, workdir: str, uri: str = "sqlite:///mlflow.db") -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # MLflow reads this when it is imported
        import mlflow

        self.client = mlflow.MlflowClient(uri)
        earlier = [run for run in self.client.search_runs(["0"]) if run.info.run_name == workdir]
        self.run_id = (earlier[0] if earlier else self.client.create_run("0", run_name=workdir)).info.run_id

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        # A metric may be named after a class, and MLflow allows few characters.
        metrics = [Metric(re.sub(r"[^\w/ -]", "_", name), value, now, step) for name, value in scalars.items()]
        self.client.log_batch(self.run_id, metrics)

    def close(self) -> None:
        self.client.set_terminated(self.run_id)


if __name__ == "__main__":
    config = coaching_jax.get_config("digits")
    config.steps = 300
    config.metric_writer = MLflowWriter  # or --config.metric_writer=tracker:MLflowWriter
    results = coaching_jax.train(config, "runs/tracker")
    print(f"Test accuracy: {results['test']['top1']:.1%}")
