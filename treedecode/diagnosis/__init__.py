"""The checks and measurements of `treedecode doctor`."""
