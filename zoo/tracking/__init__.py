"""Logs a workspace's runs to MLflow. See docs/tracking.md.

A command writes jobs to an outbox on disk, and a worker process delivers them. MLflow's import therefore overlaps with
training and stays out of the user's process, and jobs survive a killed command or an unreachable server.
"""

from zoo.tracking.listener import log_backtest, log_file, log_trial, open_tracked_workspace

__all__ = ["log_backtest", "log_file", "log_trial", "open_tracked_workspace"]
