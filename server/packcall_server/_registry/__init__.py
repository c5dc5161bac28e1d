"""What a server serves: functions, classes and init hooks."""
