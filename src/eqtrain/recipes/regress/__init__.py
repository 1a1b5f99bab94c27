"""Regression from an image to one number, after Jabon's age estimator for chest X-rays (2023)."""
