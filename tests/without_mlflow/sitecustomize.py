"""On PYTHONPATH, this hides MLflow. A command that need not log is then spared three seconds of imports."""

import sys

sys.modules["mlflow"] = None
