"""The store inside an MPI job: validate, place, attend locally, combine, finish."""
