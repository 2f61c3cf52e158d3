"""The interface that `Engine` and `Client` share: argument checks, array handling and slicing."""
