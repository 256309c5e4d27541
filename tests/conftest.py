"""The environment of every test. Only the tracking tests start MLflow, and never on the user's store."""

import os

os.environ |= {"ZOO_TRACKING": "off", "MLFLOW_DISABLE_TELEMETRY": "true"}
for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"):
    os.environ.pop(variable, None)
# Many tests start a `zoo` process, and each would compile the whole source tree again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
