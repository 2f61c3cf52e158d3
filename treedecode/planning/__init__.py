"""Predicts memory and speed for `treedecode plan`, from a model's shape and a machine's profile."""
