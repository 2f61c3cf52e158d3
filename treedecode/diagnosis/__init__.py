"""What `treedecode doctor` looks at."""
