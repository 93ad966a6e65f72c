"""`run` and `attach` with the guard library as the source."""
