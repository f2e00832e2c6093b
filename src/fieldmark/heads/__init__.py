"""Linear heads that are solved on fixed features: functions of arrays."""
