"""Incidents: the conditions of a run that warrant a notification, a log line or an alert."""
