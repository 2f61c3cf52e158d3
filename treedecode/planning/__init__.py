"""What `treedecode plan` predicts, from a model's shape and a machine's profile."""
