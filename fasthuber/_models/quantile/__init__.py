"""The quantile fit."""
