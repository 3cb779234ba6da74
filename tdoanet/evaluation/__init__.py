"""Metrics, and the studies that ``evaluate.py`` runs."""
