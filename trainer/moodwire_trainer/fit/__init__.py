"""Fitting of the linear model: features, loss, solvers and hyperparameters."""
