"""Log results to MLflow and LaminDB."""
