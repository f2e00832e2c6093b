"""Metrics and calibration: functions of arrays."""
