"""The engine's operations, by subject. Every rank runs each of them, and all accept or refuse it alike."""
