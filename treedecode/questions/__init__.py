"""Questions and their answers as text and files. Nothing here needs torch."""
