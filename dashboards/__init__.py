"""Renderers for the HTML report, its plots and MLflow's saved views. They take plain data."""
